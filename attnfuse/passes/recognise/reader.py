"""The element of a traced tensor at a symbolic point, as an expression.

Reading walks back through the operators that made the tensor. Where it cannot go on, or going on
would not pay, the tensor becomes an operand, so stopping is always correct.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from attnfuse.compat import symints
from attnfuse.errors import ProgramError
from attnfuse.ir import build, expr, limits
from attnfuse.ir.expr import Expr, kind_of
from attnfuse.ir.primitives import ROUNDINGS, Op
from attnfuse.ir.traversal import find, substitute, walk
from attnfuse.passes.capture import flex
from attnfuse.passes.capture.trace import OPAQUE, PRODUCTS, AtenOp, Value
from attnfuse.passes.indexing import views
from attnfuse.passes.indexing.indices import Point, axes_of
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.operands import Operands

_DEEPEST = 100  # operators between a site and an operand
# Each step of `x = x + x.roll(1)` doubles both the points that are read and the expression.
_MOST_POINTS = 32  # of one tensor
_LARGEST_TREE, _MOST_NODES = 5000, 400  # of a mask or a bias
_NO_SLOPE = (Op.CONST, Op.ADD, Op.SUB, Op.NEG, Op.WHERE, Op.DETACH, Op.TO_FLOAT, *ROUNDINGS)
_INEXACT = frozenset({Op.EXP, Op.LOG, Op.TANH, Op.SQRT})
_SCORED = frozenset({Op.DOT, Op.SOFTMAX, Op.REDUCE})


class Role(enum.Enum):
    """What a tensor is read as, which decides how far back it pays to look."""

    SCORE = enum.auto()  # scores, weights, masks, biases and indices
    QUERY = enum.auto()
    KEY = enum.auto()  # keys and values
    STORED = enum.auto()  # what a cache write stores
    QUANTISED = enum.auto()  # the same, before its cast to the cache's dtype


# (reader, op, its result, point, role) -> the element
Rule = Callable[["Reader", AtenOp, Value, Point, Role], Expr]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def is_scored(x: Expr) -> bool:
    return bool(x.ops & _SCORED)


def needs_exact_bits(x: Expr) -> bool:
    """Whether a last-bit difference in a transcendental function could flip a discrete result."""
    steps = (n for n in walk(x) if n.op in (Op.TO_INT, Op.FLOOR) and not is_scored(n))
    tests = (n for n in walk(x) if n.op in (Op.LT, Op.LE, Op.EQ) and not is_scored(n))
    return bool(x.ops & _INEXACT) and any(
        n.ops & _INEXACT for nodes in (steps, tests) for n in nodes
    )


class Reader:
    def __init__(self, operands: Operands, stops: set[Value]) -> None:
        self.operands, self.space, self.sizes = operands, operands.space, operands.space.sizes
        self.needs_grad = operands.saved is not None
        self.stops = stops  # values that an earlier attempt found better left as operands
        self.product: AtenOp | None = None  # of the weights and the values
        self.weights_side = 0
        self.sum_of_features: AtenOp | None = None  # that makes the scores, in a product's place
        self.key: Expr | None = None
        self.rows: frozenset[Expr] = frozenset()
        self.features: set[Expr] = set()
        self.sink_columns_before = 0
        self.rounds_as_eager = False  # else scores and weights stay in float32
        self.of_sizes: set[Expr] = set()  # floats such as `d ** -0.5`, where d is symbolic
        self.origins: dict[Expr, list[Value]] = {}
        self.obstacles: dict[Value, Decline] = {}
        self._known: dict[tuple[Any, ...], Expr] = {}
        self._visits: Counter[tuple[Value, int]] = Counter()
        self._depth = 0

    def read(self, value: Value, point: Point, time: int, role: Role = Role.SCORE) -> Expr:
        key = _key(value, point, time, role)
        if key not in self._known:
            self._depth += 1
            try:
                found = self._look_through(value, point, time, role)
            except Decline as obstacle:
                self.obstacles.setdefault(value, obstacle)
                found = None
            except ProgramError as error:
                self.obstacles.setdefault(value, Decline(Reason.BEYOND_KERNELS, error))
                found = None
            finally:
                self._depth -= 1
            self._known[key] = self._load(value, point, time, role) if found is None else found
        return self._known[key]

    def _load(self, value: Value, point: Point, time: int, role: Role) -> Expr:
        try:
            return self.operands.load(value, point, time, may_delay=role is Role.KEY)
        except Decline as decline:
            # Scores that are changed in place are no fault. What kept them from being read is.
            maker = value.root.op
            is_scores = role is Role.SCORE and maker is not None and maker.name in PRODUCTS
            raise (self.obstacles.get(value, decline) if is_scores else decline) from None

    def computed(self, value: Value, point: Point, role: Role) -> Expr:
        """An element as its operator first made it, with no falling back on a load."""
        assert value.op is not None
        return self._apply(value.op, value, point, role)

    def argument(self, op: AtenOp, actual: Any, point: Point, role: Role = Role.SCORE) -> Expr:
        """A tensor or a number that `op` broadcasts to `point`."""
        if isinstance(actual, Value):
            return self.read(actual, views.broadcast(self.space, point, actual), op.time, role)
        number = symints.symbolic(actual)
        if isinstance(number, bool | int | float):
            return expr.const(number)
        if isinstance(actual, torch.SymInt):
            return self.space.scalar(self.sizes.of(actual))
        if isinstance(actual, torch.SymFloat):
            scalar = self.operands.shared(_scalar_tensor, actual, self.operands.device)
            loaded = self.operands.load(scalar, (), None)
            if all(symbol.is_integer for symbol in getattr(number, "free_symbols", ())):
                self.of_sizes.add(loaded)
            return loaded
        raise Decline(Reason.ODD_ARGUMENT, op.describe(), type(actual).__name__)

    def holders(self, x: Expr) -> list[Value]:
        """The tensors whose element was read as `x`, from the operand outwards."""
        return [key[0] for key, found in self._known.items() if found is x]

    def is_quadratic(self, point: Point) -> bool:
        axes = axes_of(point)
        return self.key in axes and bool(axes & self.rows)

    def _look_through(self, value: Value, point: Point, time: int, role: Role) -> Expr | None:
        storage, op = value.storage, value.op
        if op is None or op.name == OPAQUE or value in self.stops or self._depth > _DEEPEST:
            return None
        for user in value.users:  # it may add a hook, even later, or cut the gradient
            if user.name == OPAQUE and user.written and (self.needs_grad or user.time < time):
                raise Decline(user.why_opaque, "the attention passes", user.describe())
        if value.parent is not None:
            if op.name not in views.MAPS:
                raise Decline(Reason.NO_RULE, op.describe())
            return self._through_view(op, value, point, time, role)
        if storage.is_input or len(storage.roots) > 1:
            return None
        self._visits[value, storage.version(time)] += 1
        if self._visits[value, storage.version(time)] > _MOST_POINTS:
            raise Decline(Reason.READ_TOO_OFTEN, _MOST_POINTS)
        writes = storage.writes_between(0, time)
        found: Expr | None
        if writes:
            found = self._after_write(writes[-1], value, point, role)
        else:
            found = self._behind_no_grad(op, self._apply(op, value, point, role))
        if found is None or not self._pays(found, point, role):
            return None
        if role is not Role.SCORE and self._copies_more_than(value, found):
            return None
        _require_modest(found)
        self.origins.setdefault(found, []).append(value)
        return found

    def _through_view(
        self, op: AtenOp, view: Value, point: Point, time: int, role: Role
    ) -> Expr | None:
        assert view.parent is not None
        if any(write.name == OPAQUE for write in view.storage.writes_between(op.time, time)):
            return None  # `detach_` on its source, say, would leave the view as it was
        found = self.read(view.parent, views.to_source(self.space, view, point), time, role)
        if op.name in views.WINDOWS and found.op == Op.LOAD and self._copies_more_than(view, found):
            return None
        return self._behind_no_grad(op, found)

    def _copies_more_than(self, value: Value, found: Expr) -> bool:
        """Whether backward would need a copy of a whole buffer, of which `value` is a part."""
        saved = self.operands.saved
        if saved is None or 0 in map(self.sizes.of, value.strides):
            return False
        size = saved.exposure.elements
        sources = (self.operands.values[node.value] for node in find(Op.LOAD, found))
        return any(size(source) > size(value) and saved.is_at_risk(source) for source in sources)

    def _apply(self, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
        if op.pure_name not in RULES or "out" in op.kwargs:
            raise Decline(Reason.NO_RULE, op.name if flex.is_call(op.owner) else op.describe())
        if any(value.users for value in op.bypassed):
            raise Decline(Reason.SHARED_INPUT, op.describe())
        if result.dtype.is_complex:
            raise Decline(Reason.COMPLEX)
        found = RULES[op.pure_name](self, op, result, point, role)
        assert found.kind == kind_of(result.dtype), f"{op.name} was read as {found.kind}"
        return build.rounded(found, result.dtype) if self.rounds_as_eager else found

    def _after_write(self, op: AtenOp, root: Value, point: Point, role: Role) -> Expr:
        if op.name == OPAQUE or op.written != [op.args[0]] or op.outputs:
            raise Decline(Reason.MAYBE_WRITTEN, op.describe())
        if self.needs_grad and any(value.storage.requires_grad for value in op.inputs):
            _require_gradient_path(op)
        covered, place = views.from_source(self.space, op.written[0], point)
        if covered is expr.FALSE:
            return self.read(root, point, op.time, role)
        if covered is expr.TRUE:
            return self._apply(op, op.written[0], place, role)
        old = self.read(root, point, op.time, role)
        new = self._written(op, place, old, role)
        return expr.where(covered, self._differentiated_only_where(covered, new, old), old)

    def _written(self, op: AtenOp, place: Point, old: Expr, role: Role) -> Expr:
        """What a write through a view puts at `place`, for the points that it covers.

        There the view's old element is `old`. Read afresh it would be a second product, and each
        further write would double the reading.
        """
        view, outer = op.written[0], self._known
        there = views.to_root(self.space, view, place)
        self._known = outer | {_key(view.root, there, op.time, role): old}
        try:
            new = self._apply(op, view, place, role)
        finally:
            self._known = outer
        # These also read points that are not covered.
        return self._apply(op, view, place, role) if new.ops & {Op.SOFTMAX, Op.REDUCE} else new

    def _differentiated_only_where(self, covered: Expr, new: Expr, old: Expr) -> Expr:
        """Outside its slice `new` is computed on numbers that eager never gave it, such as a
        masked score, where a zero cotangent times an infinite slope would be NaN."""

        def is_leaf(node: Expr) -> bool:
            return node is old or node.op in (Op.DOT, Op.LOAD)

        nodes = list(walk(new, stop=is_leaf))
        if all(is_leaf(n) or n.kind != "float" or n.op in _NO_SLOPE for n in nodes):
            return new
        leaves = [n for n in nodes if is_leaf(n) and n.kind == "float"]
        learnt = filter(self.operands.is_learnt, leaves)
        return substitute(
            new, {x: expr.where(covered, x, expr.apply(Op.DETACH, x)) for x in learnt}
        )

    def _behind_no_grad(self, op: AtenOp, found: Expr) -> Expr | None:
        if not (op.cuts_gradient and found.kind == "float" and self.operands.is_learnt(found)):
            return found
        return expr.apply(Op.DETACH, found) if is_scored(found) else None

    def _pays(self, found: Expr, point: Point, role: Role) -> bool:
        """Kernels recompute what is quadratic or nearly free; PyTorch computes the rest once."""
        if (
            role is not Role.SCORE
            or is_scored(found)
            or found.op == Op.LOAD
            or self.is_quadratic(point)
        ):
            return True
        along_keys = self.key in axes_of(point)
        return not found.ops & _INEXACT and (along_keys or Op.LOAD not in found.ops)


def _require_gradient_path(write: AtenOp) -> None:
    """Autograd must have seen the write, or the gradient takes the paths of the old contents."""
    if not write.grad_enabled:
        raise Decline(Reason.WRITTEN_UNDER_NO_GRAD)
    view = write.written[0]
    while view.parent is not None and view.op is not None:
        if view.op.cuts_gradient:
            raise Decline(Reason.WRITTEN_DETACHED)
        view = view.parent


def _require_modest(x: Expr) -> None:
    if x.tree_size <= _MOST_NODES or x.op == Op.LOAD:
        return
    if is_scored(x):
        limits.check("program nodes", sum(1 for _ in walk(x)))
    elif x.tree_size > _LARGEST_TREE or sum(1 for _ in walk(x)) > _MOST_NODES:
        raise Decline(Reason.COMPUTED_ONCE)


def _key(value: Value, point: Point, time: int, role: Role) -> tuple[Any, ...]:
    return value, point, value.storage.version(time), role


def _scalar_tensor(number: float, device: torch.device) -> torch.Tensor:
    # Inductor turns a product with a symbolic float into tensor arithmetic, with no guard on it.
    return torch.ones((), dtype=torch.float32, device=device) * number
