"""A site's program, or a reason for leaving it alone, put into words."""

from attnfuse.ir import text
from attnfuse.ir.expr import ONE, ZERO, Expr
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.ir.traversal import find, walk
from attnfuse.passes.reasons import Decline
from attnfuse.passes.recognise.operands import Call

_LONGEST = 400  # characters; shared subexpressions can make a printed tree very long


def formula(site: Site) -> str:
    sink = "" if site.sink is None else f", sink={_shown(site.sink)}"
    weight = "" if site.weight is ONE else f" * ({_shown(site.weight)})"
    return f"sum_j softmax_j({_shown(site.score)}{sink}){weight} * {_shown(site.value)}"


def declined(decline: Decline) -> tuple[str, str]:
    """Why, and what the user could change."""
    reason = decline.reason
    return reason.sentence.format(*decline.details), reason.advice.format(*decline.details)


def heads(group: int) -> str:
    if group == 1:
        return "each query head has its own keys and values"
    return f"{group} query heads share each head of keys and values, which is read once"


def mask(site: Site) -> str:
    seen, parts = visibility(site), []
    if seen.first is not ZERO or seen.stop is not site.key.size:
        parts.append(f"only keys {_shown(seen.first)} <= j < {_shown(seen.stop)} are visited")
    if seen.summary is not None:
        source = _names(*seen.summary.expressions) or "the indices"
        parts.append(f"tiles are skipped by a summary of {source}")
    return "; ".join(parts) or "none"


def cache(call: Call) -> str:
    site = call.program
    stored = [site.value, *(product.args[2] for product in site.products)]
    outermost = walk(*stored, stop=lambda node: node.op == Op.LOAD)
    loads = [n for n in outermost if n.op == Op.LOAD and n.kind == "float" and site.key in n.axes]
    values = [call.values[site.operands.index(node.value)] for node in loads]
    parts = []
    if tables := _names(*(index for node in loads for index in node.args)):
        parts.append(f"paged through {tables}")
    if any(n.op == Op.WHERE and site.key in n.args[0].axes for n in walk(*stored)):
        parts.append("read in segments where they lie")
    if any(value.dtype.itemsize == 1 for value in values):
        parts.append("fp8, converted in the kernel")
    if any(value.storage.is_input and value.storage.writes for value in values):
        parts.append("written and read in place")
    return "; ".join(parts) or "none"


def _names(*roots: Expr) -> str:
    return ", ".join(dict.fromkeys(node.value.name for node in find(Op.LOAD, *roots)))


def _shown(x: Expr) -> str:
    names: dict[Expr, str] = {}
    for node in walk(x):
        shown = text.show(node, names)
        if len(shown) > _LONGEST:
            names[node] = f"({shown[:_LONGEST]}...)"
    return text.show(x, names)
