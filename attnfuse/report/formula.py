"""A site as a paper would write it, with the user's names and no addresses.

sum_key softmax_key(where(key <= query, dot(q[head, query], k[head // 4, key]), -inf)) * v[...]
"""

from attnfuse.ir import text
from attnfuse.ir.expr import ONE, Expr
from attnfuse.ir.primitives import ROUNDINGS, Op
from attnfuse.ir.program import Site
from attnfuse.ir.reductions import MAXIMUM, SOFTMAX
from attnfuse.ir.traversal import find, walk
from attnfuse.passes.recognise.launches import Launcher
from attnfuse.passes.recognise.rules.formulas import FORMULAS
from attnfuse.passes.recognise.weights import KernelWork
from attnfuse.report.code import users_name

_LONGEST = 400  # characters; shared subexpressions can make a printed tree very long
_UNSHOWN = (Op.CHECKED, Op.TO_FLOAT, Op.DETACH, *ROUNDINGS)
_FUNCTIONS = ("sigmoid", "silu", "relu", "expm1", "log1p", "erf")  # that the IR has only in parts
_ORDER = ("batch", "head", "query", "key")


class Formula:
    """`weights` holds the softmaxes that earlier formulas of the site have spelled out."""

    def __init__(
        self,
        launcher: Launcher,
        work: KernelWork,
        site: Site,
        has_heads: bool,
        group: int,
        weights: set[str],
    ) -> None:
        self.work, self.group, self.weights, self.reader = work, group, weights, launcher.reader
        self.reductions = site.reductions
        _, query, key = find(Op.DOT, work.score)[0].args
        self.groups = query.axes - key.axes - {launcher.position}
        batch = [axis for axis in launcher.axes if axis in query.axes & key.axes]
        self.roles = dict.fromkeys(batch, "batch") | {
            launcher.position: "query",
            launcher.key: "key",
        }
        self.roles |= dict.fromkeys([*batch[-1:] * has_heads, *self.groups], "head")
        self.loads = find(Op.LOAD, work.score, work.value)
        self.keys = launcher.key.size

    def __str__(self) -> str:
        work, over = self.work, self.roles.get(self.work.key, "key")
        sink = "" if work.sink is None else f", sink={self.shown(work.sink)}"
        weights = self.shown(work.score, 5)
        leader, *others = self.reductions
        if leader is MAXIMUM:
            return f"max_{over} {weights}"
        if leader is SOFTMAX:
            weights = f"softmax_{over}({self.shown(work.score)}{sink})"
            self.weights.add(weights)
        factors = [self.shown(x, 5) for x in (work.weight, work.value) if x is not ONE]
        return " * ".join([f"sum_{over} {weights}", *factors]) + "".join(
            f", with its {each.name}" for each in others
        )

    def shown(self, x: Expr, above: int = 0) -> str:
        names: dict[Expr, str] = {self.keys: "keys"} if self.keys.op == Op.PARAM else {}
        calls: dict[Expr, tuple[str, Expr]] = {}
        for node in walk(x):
            if node.kind == "float" and Op.DOT in node.ops and Op.WHERE in x.ops:
                calls |= {FORMULAS[name](node): (name, node) for name in _FUNCTIONS}
            if node in calls:
                names[node] = f"{calls[node][0]}({text.show(calls[node][1], names)})"
            elif node not in names and (name := self._name(node, names)) is not None:
                names[node] = name
            if len(shown := text.show(node, names)) > _LONGEST:
                names[node] = f"({shown[:_LONGEST]}...)"
        return text.show(x, names, above)

    def _name(self, node: Expr, names: dict[Expr, str]) -> str | None:
        if node.op == Op.AXIS:
            return self.roles.get(node, "feature")
        if node.op in _UNSHOWN:
            return text.show(node.args[0], names, 6)
        if (plain := _without_its_guard(node)) is not node:
            return text.show(plain, names, 6)
        if node.op == Op.LISTED:
            return f"is_listed({text.show(node.args[2], names)})"
        if node.op == Op.OUTPUT:
            return f"row_{node.value.name}"
        if node.op == Op.SOFTMAX:
            spelled = f"softmax_key({', sink='.join(text.show(arg, names) for arg in node.args)})"
            return "weight" if spelled in self.weights else spelled
        if node.op == Op.DOT:
            return f"dot({text.show(node.args[1], names)}, {text.show(node.args[2], names)})"
        if node.op == Op.MUL and node.args[0] is node.args[1]:
            return f"{text.show(node.args[0], names, 6)}**2"
        return self._element(node, names) if node.op == Op.LOAD else None

    def _element(self, load: Expr, names: dict[Expr, str]) -> str:
        """An index is spelled out only if it is a look-up, or mixes the query with the key."""

        def roles(x: Expr) -> set[str | None]:
            return {self.roles.get(axis) for axis in x.axes}

        telling = [x for x in load.args if Op.LOAD in x.ops or {"query", "key"} <= roles(x)]
        plain = {role for x in load.args if x not in telling for role in roles(x)}
        is_shared = self.group > 1 and self.groups.isdisjoint(load.axes)
        index = [
            f"head // {self.group}" if r == "head" and is_shared else r
            for r in _ORDER
            if r in plain
        ]
        index += [text.show(x, names) for x in telling]
        # The first name that the other loads lack, as `k` after `q, k, v = qkv`.
        others = {v for x in self.loads if x is not load for v in self.reader.holders(x)}
        holders = sorted(self.reader.holders(load), key=others.__contains__)
        name = next(filter(None, map(users_name, holders)), "table")
        return name + (f"[{', '.join(index)}]" if index else "")


def _without_its_guard(node: Expr) -> Expr:
    """An index as the user wrote it: neither wrapped if negative, nor clamped for overflow."""
    if node.op == Op.WHERE and node.kind == "int":
        _, wrapped, index = node.args
        is_wrapped = wrapped.op == Op.ADD and index in wrapped.args
        return index if is_wrapped and (index < 0) in node.args[0].args else node
    if node.op in (Op.MIN, Op.MAX) and node.kind == "int":
        index, limit = node.args
        return index if limit.is_const() and abs(limit.value) > 2**60 else node
    return node
