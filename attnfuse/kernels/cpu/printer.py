"""Expressions as the member functions of a C++ struct.

Each value is computed at the outermost *stage* whose axes it depends on. A stage is a small struct
that the templates make once for a batch entry, a row or a key. Inside a function, a value that is
the same in every lane, or linear across them, stays a scalar.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce

from attnfuse.ir.expr import DTYPE_NAMES, ZERO, Expr, Operand
from attnfuse.ir.integers import is_size
from attnfuse.ir.primitives import Op
from attnfuse.ir.traversal import walk
from attnfuse.kernels.cpu.addresses import Addresses, integer, literal
from attnfuse.kernels.cpu.arguments import Arguments
from attnfuse.kernels.cpu.lanes import UNIT, Lanes

_SCALARS = {"bool": "bool", "int": "i64", "float": "float"}
VECTORS = {"bool": "vi", "int": "vl", "float": "vf"}
_LEAVES = (Op.CONST, Op.PARAM, Op.STRIDE, Op.LITERAL, Op.LOCAL)
# Any other primitive is a function of its own name, in integers.h or floats.h.
_OPERATORS = {
    Op.ADD: "{} + {}",
    Op.SUB: "{} - {}",
    Op.MUL: "{} * {}",
    Op.DIV: "{} / {}",
    Op.NEG: "-{}",
    Op.LT: "{} < {}",
    Op.LE: "{} <= {}",
    Op.EQ: "{} == {}",
    Op.AND: "{} & {}",
    Op.OR: "{} | {}",
    Op.NOT: "negate({})",
}
# The arguments that have faster forms as scalars.
_UNSPLATTED = {Op.FLOORDIV: (1,), Op.MOD: (1,), Op.RANDOM: (0, 1, 2), Op.WHERE: (0,)}


def element_type(operand: Operand) -> str:
    name = DTYPE_NAMES[operand.dtype]
    return "boolean" if name == "bool" else name


def spelled(op: Op, args: Sequence[str]) -> str:
    return _OPERATORS[op].format(*args) if op in _OPERATORS else f"{op}({', '.join(args)})"


def product(sizes: Iterable[Expr]) -> Expr:
    return reduce(lambda total, size: integer(Op.MUL, total, size), sizes, literal(1))


class Struct:
    """`depths` has every axis; `supplied` replaces the nodes that a template computes."""

    def __init__(
        self,
        name: str,
        arguments: Arguments,
        width: int,
        depths: Mapping[Expr, int],
        supplied: Mapping[Expr, Expr] | None = None,
    ) -> None:
        self.name, self.arguments, self.width = name, arguments, width
        self.lower = Addresses(arguments, width, depths, supplied or {})
        self.names = (f"x{number}" for number in itertools.count())
        self._statics: list[str] = []
        self._stages: list[Stage] = []
        self._functions: list[tuple[str, Body]] = []

    def constant(self, kind: str, name: str, value: int | str | Sequence[int | str]) -> None:
        def shown(x: int | str) -> str:
            return str(x).lower() if isinstance(x, bool) else str(x)

        if isinstance(value, int | str):
            text = f"{name} = {shown(value)}"
        else:
            text = f"{name}[] = {{{', '.join(map(shown, value))}}}"
        self._statics.append(f"static constexpr {kind} {text};")

    def static(self, head: str, lines: list[str]) -> None:
        """A function that reads none of the call's arguments."""
        self._statics += [f"INLINE static {head} {{", *_indented(lines), "}"]

    def stage(self, name: str, maker: str, axes: Sequence[Expr], outer: Stage | None) -> Stage:
        self._stages.append(Stage(self, name, maker, axes, outer))
        return self._stages[-1]

    def function(
        self,
        head: str,
        stage: Stage | None = None,
        lane: Expr | None = None,
        before: str = "",
        after: str = "",
    ) -> Body:
        """Takes (before, the stages, the first lane's position and the lane count, after)."""
        lanes = "" if lane is None else "i64 j, int n"
        parameters = filter(None, [before, stage.parameters if stage else "", lanes, after])
        body = Body(self, stage, lane, self.width)
        self._functions.append((f"{head}({', '.join(parameters)})", body))
        return body

    def returns(
        self,
        name: str,
        x: Expr,
        stage: Stage | None = None,
        lane: Expr | None = None,
        before: str = "",
        after: str = "",
    ) -> None:
        kind = (_SCALARS if lane is None else VECTORS)[x.kind]
        body = self.function(f"{kind} {name}", stage, lane, before, after)
        (x,) = body.take(x)
        body.add(f"return {body.value(x) if lane is None else body.vector(x)};")

    def text(self) -> str:
        lines = list(self._statics)
        for stage in self._stages:
            lines += stage.definition()
        for head, body in self._functions:
            lines += _function(head, body.lines)
        return "\n".join([f"struct {self.name} : Arguments {{", *_indented(lines), "};"])


class Stage:
    """Made from the row-major position of a point of its axes."""

    def __init__(
        self, struct: Struct, name: str, maker: str, axes: Sequence[Expr], outer: Stage | None
    ) -> None:
        self.name, self.maker, self.outer = name, maker, outer
        self.axes: frozenset[Expr] = frozenset(axes) | (outer.axes if outer else frozenset())
        self.variable = name[0].lower()
        own = f"const {name}& {self.variable}"
        self.parameters: str = f"{outer.parameters}, {own}" if outer else own
        self.fields: dict[str, Expr] = {}
        self._body = Body(struct, outer, None, struct.width)
        for axis in reversed(axes):
            peeled = axis is not axes[0]
            self._body.bind(axis, f"peel(at, {self._body.value(axis.size)})" if peeled else "at")

    def holds(self, x: Expr) -> bool:
        return x.axes <= self.axes and Op.LOCAL not in x.ops

    def field(self, x: Expr) -> str:
        if self.outer is not None and self.outer.holds(x):
            return self.outer.field(x)
        name = self._body.value(x)
        self.fields[name] = x
        return f"{self.variable}.{name}"

    def definition(self) -> list[str]:
        fields = "".join(f" {_SCALARS[x.kind]} {name};" for name, x in self.fields.items())
        outer = f"{self.outer.parameters}, " if self.outer else ""
        lines = [*self._body.lines, f"return {{{', '.join(self.fields)}}};"]
        head = f"{self.name} {self.maker}({outer}i64 at)"
        return [f"struct {self.name} {{{fields} }};", *_function(head, lines)]


class Body:
    """The statements of one function. Its methods take expressions that `take` has lowered."""

    def __init__(
        self, struct: Struct, stage: Stage | None, lane: Expr | None, width: int, first: str = "j"
    ) -> None:
        self.lines: list[str] = []
        # With no axis, every value is a scalar. That is how one run's address is found.
        self.lanes = Lanes(lane if width > 1 else None, struct.width, struct.arguments)
        self._struct, self._stage = struct, stage
        self._known: dict[Expr, str] = {} if lane is None else {lane: first}
        self._roots: list[Expr] = []

    def take(self, *expressions: Expr) -> list[Expr]:
        lowered = [self._struct.lower(x) for x in expressions]
        self._roots += lowered
        return lowered

    def add(self, line: str) -> None:
        self.lines.append(line)

    def bind(self, x: Expr, text: str) -> None:
        kind = (_SCALARS if self.lanes.is_scalar(x) else VECTORS)[x.kind]
        self._known[x] = name = next(self._struct.names)
        self.add(f"const {kind} {name} = {text};")

    @contextmanager
    def nested(self, head: str) -> Iterator[None]:
        lines, known = self.lines, self._known
        self.lines, self._known = [], dict(known)
        yield
        self.lines, self._known = [*lines, f"{head} {{", *_indented(self.lines), "}"], known

    def value(self, root: Expr) -> str:
        """A vector, or the first lane's value if the other lanes follow from it."""
        if root.op in _LEAVES:
            return self._leaf(root)
        if root not in self._known and self._stage is not None and self._stage.holds(root):
            return self._stage.field(root)
        for node in walk(root, stop=lambda n: self._is_ready(n) or self._is_lazy(n)):
            if not self._is_ready(node):
                self._emit(node)
        return self._known[root]

    def vector(self, x: Expr) -> str:
        if not self.lanes.is_scalar(x):
            return self.value(x)
        if self.lanes.is_uniform(x):
            return f"splat({self.value(x)})"
        return f"ramp({self._start_and_slope(x)})"

    def pointer(self, fetch: Expr) -> str:
        position = self._struct.arguments.positions[fetch.value]
        return f"tensor<{element_type(fetch.value)}>({position})"

    def place(self, fetch: Expr) -> str:
        """Where the lanes' elements lie, as the functions of tensors.h take it."""
        (offset,) = fetch.args
        if self.lanes.is_consecutive(offset):
            return f"{self.pointer(fetch)} + {self.value(offset)}"
        return f"{self.pointer(fetch)}, {self.vector(offset)}"

    def raw(self, fetch: Expr) -> str:
        if not self._is_in_runs(fetch):
            return f"read({self.place(fetch)}, n)"
        name = self.offset_by_lane(fetch)
        return f"read_runs<{self.lanes[fetch.args[0]].run}>({self.pointer(fetch)}, n, {name})"

    def offset_by_lane(self, fetch: Expr) -> str:
        """The name of a new function from a lane's number to its offset."""
        inner = Body(self._struct, self._stage, self.lanes.axis, 1, first="(j + lane)")
        inner.add(f"return {inner.value(fetch.args[0])};")
        name = next(self._struct.names)
        self.lines += [f"auto {name} = [&](int lane) INLINED {{", *_indented(inner.lines), "};"]
        return name

    def _start_and_slope(self, x: Expr) -> str:
        slope = self.lanes[x].slope
        unit = slope.is_const() and abs(slope.value) == 1
        return f"{self.value(x)}, {slope.value if unit else self.value(slope)}"

    def _leaf(self, node: Expr) -> str:
        if node.op == Op.LOCAL:
            return node.value
        if node.op == Op.LITERAL or node is ZERO:
            return f"i64({node.value})"
        if node.kind == "bool":
            return str(node.value).lower()
        slot = self._struct.arguments.slot(node)
        return f"real({slot})" if node.kind == "float" else f"numbers[{slot}]"

    def _is_ready(self, x: Expr) -> bool:
        hoisted = self._stage is not None and self._stage.holds(x)
        return hoisted or x in self._known or x.op in _LEAVES

    def _is_lazy(self, x: Expr) -> bool:
        return x.op == Op.UNPACK or self._is_in_runs(x) or self._is_branch(x) or self._is_bytes(x)

    def _is_bytes(self, x: Expr) -> bool:
        """An integer cache's numbers, which need not pass through 64-bit lanes."""
        is_read = x.op == Op.TO_FLOAT and x.args[0].op == Op.FETCH and not self.lanes.is_scalar(x)
        return is_read and x.args[0].value.dtype.itemsize == 1

    def _is_ramp(self, x: Expr) -> bool:
        return self.lanes.is_scalar(x) and not self.lanes.is_uniform(x)

    def _is_in_runs(self, x: Expr) -> bool:
        pattern = self.lanes[x.args[0]] if x.op == Op.FETCH else None
        return pattern is not None and pattern.slope is UNIT and pattern.run < self.lanes.width

    def _is_branch(self, x: Expr) -> bool:
        """A choice between floats that are read from memory, such as the parts of a `cat`."""
        if x.op != Op.WHERE or x.kind != "float" or self.lanes.is_scalar(x):
            return False
        return any(Op.FETCH in side.ops and Op.LOCAL not in side.ops for side in x.args[1:])

    def _emit(self, node: Expr) -> None:
        if self._is_branch(node):
            self._branch(node)
        elif node.op == Op.UNPACK:
            (first, feature), (found, size) = node.args, node.value
            form = ", ".join(str(int(x)) for x in (size // 2 * found.in_halves, *found[2:]))
            start = f"(const u8*){self.pointer(first)} + {self.value(first.args[0])}"
            self.bind(node, f"unpack<{form}>({start}, {self.value(feature)})")
        elif self._is_bytes(node):
            self.bind(node, f"bytes_as_floats({self.raw(node.args[0])})")
        elif node.op == Op.FETCH and self.lanes.is_scalar(node):
            self.bind(node, f"element({self.pointer(node)} + {self.value(node.args[0])})")
        elif node.op == Op.FETCH:
            self.bind(node, f"widen({self.raw(node)})")
        elif node.op == Op.TO_FLOAT and self._is_ramp(node.args[0]):
            self.bind(node, f"float_ramp({self._start_and_slope(node.args[0])})")
        else:
            args = [self._argument(node, position) for position in range(len(node.args))]
            is_quick = node.op == Op.LOG and Op.LOCAL in node.ops  # it decides no bucket
            self.bind(node, f"quick_log({args[0]})" if is_quick else spelled(node.op, args))

    def _argument(self, node: Expr, position: int) -> str:
        arg = node.args[position]
        unsplatted = position in _UNSPLATTED.get(node.op, ()) and self.lanes.is_uniform(arg)
        return self.value(arg) if self.lanes.is_scalar(node) or unsplatted else self.vector(arg)

    def _branch(self, node: Expr) -> None:
        """Evaluate each side only if some lane takes it."""
        condition, *sides = node.args
        chosen = self.value(condition)
        # What is needed elsewhere too is computed first, so that nothing is printed twice.
        elsewhere = set(walk(*self._roots, stop=lambda x: x is node)) | set(walk(sides[0])) & set(
            walk(sides[1])
        )
        for x in walk(*sides, stop=lambda x: self._is_ready(x) or x in elsewhere):
            if x in elsewhere and not self._is_ready(x) and not is_size(x):
                self.value(x)
        uniform = self.lanes.is_scalar(condition)
        tests = (chosen, f"!{chosen}") if uniform else (f"any({chosen})", f"!all({chosen})")
        names = [next(self._struct.names) for _ in sides]
        for name, test, side in zip(names, tests, sides):
            self.add(f"vf {name}{{}};")
            with self.nested(f"if ({test})"):
                text = self.vector(side)
                self.add(f"{name} = {text};")
        self.bind(node, f"where({chosen}, {names[0]}, {names[1]})")


def _function(head: str, lines: list[str]) -> list[str]:
    return [f"INLINE {head} const {{", *_indented(lines), "}"]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]
