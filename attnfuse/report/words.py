"""The sentences of a report: what a fused site does, or why a site is not fused."""

from collections.abc import Callable
from typing import Any

from attnfuse.ir.expr import ZERO, Expr
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.ir.traversal import find, walk
from attnfuse.passes.reasons import Decline
from attnfuse.passes.recognise.operands import Call
from attnfuse.passes.recognise.states.calls import StateCall
from attnfuse.report.code import users_name


def declined(decline: Decline) -> tuple[str, str]:
    """Why, and what the user could change."""
    reason = decline.reason
    return reason.sentence.format(*decline.details), reason.advice.format(*decline.details)


def heads(group: int) -> str:
    if group == 1:
        return "each query head has its own keys and values"
    return f"{group} query heads share one key-value head, which is read only once"


def of_a_state(call: StateCall) -> dict[str, Any]:
    """The fields of a site that takes linear time."""
    mode, decay = call.mode, " * exp(gate)" if call.factors.decays else ""
    if mode is None:
        formula, seen = "q @ (k.mT @ v)", "none"
    else:
        read = "u = v - q @ state" if mode.solves else "out = q @ state"
        formula = f"state = state{decay} + outer(k, {'u' if mode.solves else 'v'}); {read}"
        seen = f"key {'>' if mode.reverse else '<'}{'' if mode.strict else '='} query"
    why = "with no softmax, the keys fold into a state, so the time is linear"
    return {"formula": formula, "heads": "", "mask": seen, "cache": "none", "why": why}


def of_quadratic_time(decline: Decline | None) -> str:
    return "" if decline is None else f"; its time is quadratic, as {declined(decline)[0]}"


def mask(site: Site, shown: Callable[[Expr], str]) -> str:
    seen, parts = visibility(site), []
    if seen.first is not ZERO or seen.stop is not site.key.size:
        parts.append(f"only keys with {shown(seen.first)} <= key < {shown(seen.stop)} are read")
    if seen.summary is not None:
        parts.append(
            f"a tile is skipped if {shown(seen.summary.visible)} is false everywhere in it"
        )
    return "; ".join(parts) or "none"


def cache(call: Call) -> str:
    site = call.program
    stored = [site.value, *(product.args[2] for product in site.products)]
    outermost = walk(*stored, stop=lambda node: node.op == Op.LOAD)
    loads = [n for n in outermost if n.op == Op.LOAD and site.key in n.axes and n.kind != "bool"]
    values = [call.values[site.operands.index(node.value)] for node in loads]
    parts = []
    if tables := find(Op.LOAD, *(index for node in loads for index in node.args)):
        held = (call.values[site.operands.index(node.value)] for node in tables)
        names = dict.fromkeys(users_name(value.root) or "a table" for value in held)
        parts.append(f"paged, with its indices in {', '.join(names)}")
    choices = (n for n in walk(*stored, stop=lambda node: node.op == Op.LOAD) if n.op == Op.WHERE)
    if any(site.key in choice.args[0].axes for choice in choices):
        parts.append("read from separate tensors, without concatenating them")
    for dtype in {value.dtype for value in values if value.dtype.itemsize == 1}:
        stored_as = "fp8" if dtype.is_floating_point else "integers"
        parts.append(f"stored as {stored_as}, and converted inside the kernel")
    if any(value.storage.is_input and value.storage.writes for value in values):
        parts.append("written and read in place")
    return "; ".join(parts) or "none"
