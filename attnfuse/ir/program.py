"""The three things a kernel can be asked for: attention, a mask's summary, and cache writes."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch

from attnfuse.errors import ProgramError
from attnfuse.ir import limits
from attnfuse.ir.expr import DTYPE_NAMES, ONE, TRUE, ZERO, Expr, Operand
from attnfuse.ir.integers import is_size, value_of
from attnfuse.ir.primitives import PRIMITIVES, Op
from attnfuse.ir.reducer import Reducer, reducer
from attnfuse.ir.reductions import SOFTMAX, Reduction
from attnfuse.ir.traversal import find, walk

P = TypeVar("P", bound="Program")

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
KEY_TILE = 64  # keys to one entry of a summary
SUMMARY_ROWS = 1024  # beyond this, neighbouring rows share an entry, so a summary stays linear
SOME_VISIBLE, SOME_MASKED = 1, 2  # the bits of an entry

_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")
_KERNEL_OPS = frozenset(PRIMITIVES.values()) | {Op.CONST, Op.PARAM, Op.AXIS, Op.LOAD, Op.DOT}


@dataclass(frozen=True)
class Program:
    """Called with one tensor for each operand, and a list of ints that `param` nodes refer to."""

    operands: tuple[Operand, ...]

    @cached_property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(_expressions(self))

    @cached_property
    def axes(self) -> tuple[Expr, ...]:
        return tuple(find(Op.AXIS, *self.expressions))

    @cached_property
    def loads(self) -> tuple[Expr, ...]:
        return tuple(find(Op.LOAD, *self.expressions))

    @cached_property
    def int_count(self) -> int:
        return 1 + max((node.value for node in find(Op.PARAM, *self.expressions)), default=-1)

    def map(self: P, change: Callable[[Expr], Expr]) -> P:
        """The same program with every expression changed."""
        return _map(self, change)

    def validate(self) -> None:
        """Raise a ProgramError unless every lowering can take this program."""
        nodes = list(walk(*self.expressions))
        axes = [node for node in nodes if node.op == Op.AXIS]
        limits.check("operands", len(self.operands))
        limits.check("program nodes", len(nodes))
        limits.check("axes", len(axes))
        names = [operand.name for operand in self.operands] + [a.value for a in axes]
        _require(all(map(_NAME.fullmatch, names)), "names must be short lower-case identifiers")
        _require(len(set(names)) == len(names), "two operands or axes have the same name")
        _require(all(o.dtype in DTYPE_NAMES for o in self.operands), "an unsupported dtype")
        _require(all(is_size(a.size) for a in axes), "a size is not plain arithmetic")
        for node in nodes:
            _require(node.op in _KERNEL_OPS, f"{node.op} cannot run in a kernel")
        ranks: dict[Operand, int] = {}
        for node in self.loads:
            limits.check("tensor rank", len(node.args))
            _require(node.value in self.operands, f"{node.value.name} is not an operand")
            rank = ranks.setdefault(node.value, len(node.args))
            _require(rank == len(node.args), f"{node.value.name} is used with two ranks")


@dataclass(frozen=True)
class Layout:
    """A result's shape, and where each element goes in it."""

    shape: tuple[Expr, ...]
    index: tuple[Expr, ...]

    def sizes(self, ints: Sequence[int]) -> list[int]:
        return [value_of(size, ints) for size in self.shape]


@dataclass(frozen=True, kw_only=True)
class Site(Program):
    """Reductions of each row's scores over the keys. For the usual one,
    out[batch, rows, feature] = sum over key of softmax(score) * weight * value.

    Keys and values do not depend on `rows`, so all the rows of one batch entry (a query's
    position, then its head within a group) share one pass over them.
    """

    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]  # outermost first
    key: Expr
    feature: Expr
    score: Expr  # of batch, rows and key; holds one or more dot(feature, query, key) nodes
    value: Expr = ONE  # of batch, key and feature. With no features, no values are weighed.
    dtype: torch.dtype
    out: Layout
    # Float32 tensors of this layout, stacked: `Reducer.stats`. A softmax has each row's largest
    # score m, and the sum of exp(score - m), both with the sink. With no key, they are -inf and 0.
    stats: Layout | None = None
    weight: Expr = ONE  # a factor on the probabilities, free of dots
    sink: Expr | None = None  # of batch and rows: a logit that joins the denominator alone
    # A row whose scores are all -inf has NaN probabilities, unless `empty_is_zero`.
    empty_is_zero: bool = False
    # False where the source overwrites a NaN probability with zero. A row of NaN
    # probabilities gives NaN if this holds for any of its keys, else zero.
    keeps_nan: Expr = TRUE
    # Ragged batches: how much of rows[0] and of `key` each batch entry has. Both are clamped
    # to the axis. Nothing past them is checked, read or written.
    query_count: Expr | None = None
    key_count: Expr | None = None
    # A batch entry's bits must not depend on the other entries, the axes' sizes or the threads.
    invariant: bool = False
    reductions: tuple[Reduction, ...] = (SOFTMAX,)  # the first one weighs the values
    label: Expr = ZERO  # of batch and rows: the key that a row picks
    # Another pass computes the same scores, perhaps with queries and keys exchanged, and must get
    # the same bits. A kernel then takes each step as written, whatever the sizes.
    same_bits: bool = False
    # The result is left in float32 for the caller to round, so that backward has all its digits.
    unrounded: bool = False
    # What a masked key or value holds never shows, even NaN: see `runtime/masked_contents.py`.
    ignores_masked: bool = False
    # Most keys lie outside each row's own range, so a summary would cost more than the attention.
    unsummarized: bool = False

    @property
    def result_dtype(self) -> torch.dtype:
        return torch.float32 if self.unrounded else self.dtype

    @property
    def reducer(self) -> Reducer:
        return reducer(self.reductions)

    @property
    def is_plain_softmax(self) -> bool:
        return self.reductions == (SOFTMAX,)

    def stats_shape(self, ints: Sequence[int]) -> list[int]:
        assert self.stats is not None
        return [len(self.reducer.stats), *self.stats.sizes(ints)]

    @cached_property
    def products(self) -> tuple[Expr, ...]:
        return tuple(find(Op.DOT, self.score))

    def validate(self) -> None:
        super().validate()
        outer = self.batch + self.rows
        _distinct_axes(*outer, self.key, self.feature)
        _require(self.dtype in FLOAT_DTYPES, f"the result cannot be {self.dtype}")
        _require(bool(self.products), "the score holds no dot product")
        _require(self.sink is None or self.is_plain_softmax, "a sink needs a softmax alone")
        _require(
            self.reducer.leader is SOFTMAX or self.keeps_nan is TRUE, "keeps_nan needs a softmax"
        )
        limits.check("score products", len(self.products))
        _scoped("score", self.score, "float", *outer, self.key, dots=True)
        _scoped("value", self.value, "float", *self.batch, self.key, self.feature)
        _scoped("weight", self.weight, "float", *outer, self.key)
        _scoped("keeps_nan", self.keeps_nan, "bool", *outer, self.key)
        _scoped("sink", self.sink, "float", *outer)
        _scoped("label", self.label, "int", *outer)
        _scoped("query_count", self.query_count, "int", *self.batch)
        _scoped("key_count", self.key_count, "int", *self.batch)
        _require(self.query_count is None or bool(self.rows), "query_count needs a row axis")
        for feature, query, key in (product.args for product in self.products):
            _distinct_axes(*outer, self.key, feature)
            _scoped("a query", query, "float", *outer, feature)
            _scoped("a key", key, "float", *self.batch, self.key, feature)
        for layout, axes in ((self.out, (*outer, self.feature)), (self.stats, outer)):
            if layout is not None:
                limits.check("tensor rank", len(layout.shape))
                _require(len(layout.shape) == len(layout.index), "a layout's ranks differ")
                for size, index in zip(layout.shape, layout.index):
                    _require(is_size(size), "a shape is not plain")
                    _scoped("a result's index", index, "int", *axes)
        for node in find(Op.LOAD, *self.expressions):
            _require(Op.DOT not in node.ops, "an index depends on a score")


@dataclass(frozen=True)
class Summary(Program):
    """A uint8 tensor [batch entries, row blocks, key tiles] that says how each tile is masked.

    `batch` and `rows` are flattened, and row r falls in block r // ceil(rows / SUMMARY_ROWS).
    An entry has SOME_VISIBLE if `visible` holds anywhere in it, and SOME_MASKED unless `unmasked`
    holds everywhere in it. Blocks past the last row hold zero.
    """

    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    key: Expr
    visible: Expr
    unmasked: Expr

    def shape(self, ints: Sequence[int]) -> list[int]:
        batch, rows = (
            math.prod(value_of(a.size, ints) for a in axes) for axes in (self.batch, self.rows)
        )
        tiles = (value_of(self.key.size, ints) + KEY_TILE - 1) // KEY_TILE
        return [batch, torch.sym_min(rows, SUMMARY_ROWS), tiles]

    def validate(self) -> None:
        super().validate()
        _distinct_axes(*self.batch, *self.rows, self.key)
        for condition in (self.visible, self.unmasked):
            _scoped("a mask", condition, "bool", *self.batch, *self.rows, self.key)


@dataclass(frozen=True)
class Store:
    """For every point of `axes` where `when` holds: target = value, cast as Tensor.to does."""

    axes: tuple[Expr, ...]  # the last is the one to vectorise
    target: Expr  # a load
    value: Expr
    when: Expr = TRUE


@dataclass(frozen=True)
class Update(Program):
    """Stores that touch disjoint elements and read no target. Their targets come first among
    the operands. A plain load stored in its own dtype is copied bit for bit."""

    stores: tuple[Store, ...]

    @cached_property
    def targets(self) -> tuple[Operand, ...]:
        return tuple(dict.fromkeys(store.target.value for store in self.stores))

    def validate(self) -> None:
        super().validate()
        _require(bool(self.stores), "an update needs a store")
        for store in self.stores:
            _distinct_axes(*store.axes)
            _require(store.target.op == Op.LOAD, "a store's target must be a tensor element")
            target, value = store.target, store.value
            is_copy = value.op == Op.LOAD and value.value.dtype == target.value.dtype
            is_byte = target.kind == "int" and target.value.dtype.itemsize == 1
            _scoped("a target", target, "int" if is_byte else "float", *store.axes)
            _scoped("a stored value", value, target.kind if is_copy else "float", *store.axes)
            _scoped("a store's condition", store.when, "bool", *store.axes)
        _require(self.operands[: len(self.targets)] == self.targets, "targets must come first")
        for store in self.stores:
            read = {n.value for n in find(Op.LOAD, store.value, store.when, *store.target.args)}
            _require(not read & set(self.targets), "an update reads a tensor that it writes")


def flat_index(axes: Sequence[Expr]) -> Expr:
    """The row-major position of a point of these axes."""
    position = ZERO
    for one in axes:
        position = position * one.size + one
    return position


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ProgramError(message)


def _distinct_axes(*axes: Expr) -> None:
    _require(all(one.op == Op.AXIS for one in axes), "expected an axis")
    _require(len(set(axes)) == len(axes), "an axis has two roles")


def _scoped(what: str, x: Expr | None, kind: str, *axes: Expr, dots: bool = False) -> None:
    if x is not None:
        _require(x.kind == kind, f"{what} must be {kind}, not {x.kind}")
        _require(dots or Op.DOT not in x.ops, f"{what} cannot hold a dot product")
        stray = sorted(one.value for one in x.axes - set(axes))
        _require(not stray, f"{what} cannot depend on {', '.join(stray)}")


def _expressions(part: Any) -> Iterator[Expr]:
    if isinstance(part, Expr):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from _expressions(item)
    elif isinstance(part, Program | Layout | Store):
        for field in dataclasses.fields(part):
            yield from _expressions(getattr(part, field.name))


def _map(part: Any, change: Callable[[Expr], Expr]) -> Any:
    if isinstance(part, Expr):
        return change(part)
    if isinstance(part, tuple):
        return tuple(_map(item, change) for item in part)
    if isinstance(part, Program | Layout | Store):
        fields = dataclasses.fields(part)
        return type(part)(**{f.name: _map(getattr(part, f.name), change) for f in fields})
    return part
