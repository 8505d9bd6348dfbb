"""A mask that is scattered from indices is a gather: each query walks its own list of keys.

softmax(where(listed(j), s[j], -inf)) @ v   ->   softmax(s[list[t]]) @ v[list[t]]

Under a finite fill the other keys count too, in a row that has nothing higher to see. They then
follow the list, still under their fill, so that a kernel reads them only for such a row.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse.ir.expr import TRUE, ZERO, Expr, apply, where
from attnfuse.ir.integers import is_size
from attnfuse.ir.primitives import Op
from attnfuse.ir.transforms.visibility import ceiling_unless
from attnfuse.ir.traversal import find, substitute
from attnfuse.passes.indexing.indices import Space
from attnfuse.passes.indexing.sizes import tidy

# Rows that share their keys take them as a matrix, which is this much cheaper for each score.
_COST_OF_A_LIST = 8


def listed_once(index: Tensor, dim: int, size: int) -> Tensor:
    """The same indices in order, with -1 - index in the place of each repeat."""
    ordered = torch.ops.attnfuse.checked_index(index, size, "").int().sort(dim).values
    place = torch.arange(index.shape[dim], device=index.device)
    is_first = (place == 0).view([-1 if n == dim else 1 for n in range(index.ndim)])
    earlier = ordered.index_select(dim, (place - 1).clamp(min=0))
    return torch.where(is_first | (ordered != earlier), ordered, -1 - ordered)


class KeyList(NamedTuple):
    axis: Expr  # along a query's list
    changes: dict[Expr, Expr]
    exists: Expr
    has_other_keys: bool = False

    def score(self, x: Expr) -> Expr:
        return where(self.exists, self.other(x), -math.inf)

    def other(self, x: Expr) -> Expr:
        return substitute(x, self.changes)


def key_list(space: Space, score: Expr, key: Expr) -> KeyList | None:
    """For a softmax's score. The list may name keys, or blocks of keys."""
    found = find(Op.LISTED, score)
    if len(found) != 1 or (fill := ceiling_unless(score, key, found[0])) == math.inf:
        return None
    entry, index, place = found[0].args
    is_a_block = place.op == Op.FLOORDIV and place.args[0] is key and is_size(place.args[1])
    if place is not key and not (is_a_block and place.args[1].is_const()):
        return None
    width, keys = place.args[1].value if is_a_block else 1, space.extents[key]
    count = tidy(space.extents[entry] * width)
    listed, whole = space.sizes.examples([count, keys])
    if isinstance(keys, int) and listed * _COST_OF_A_LIST > whole:
        return None
    entries, has_other_keys = space.extents[entry], fill > -math.inf
    if has_other_keys and not isinstance(entries, int):  # the search takes a fixed number of steps
        return None

    def item(number: Expr) -> Expr:
        return substitute(index, {entry: number})

    def inside(at: Expr) -> Expr:
        return apply(Op.MAX, apply(Op.MIN, at, space.scalar(tidy(keys - 1))), 0)

    axis = space.axis("listed", tidy(count + keys) if has_other_keys else count)
    block = item(apply(Op.MIN, axis // width, entries - 1) if has_other_keys else axis // width)
    at = block * width + axis % width
    exists = (block >= 0) & (at < key.size)
    if not has_other_keys:
        return KeyList(axis, {found[0]: TRUE, key: inside(at)}, exists)
    in_list, other = axis < space.scalar(count), axis - space.scalar(count)
    is_new = ~_holds(item, entries - 1, inside(other) // width)
    changes = {found[0]: in_list, key: inside(where(in_list, at, other))}
    return KeyList(axis, changes, where(in_list, exists, is_new), has_other_keys=True)


def _holds(item: Callable[[Expr], Expr], last: int, wanted: Expr) -> Expr:
    """A binary search in a list from `listed_once`."""

    def index_at(number: Expr) -> Expr:
        return apply(Op.MAX, item(number), -1 - item(number))

    found = ZERO
    for power in reversed(range(last.bit_length())):
        probe = apply(Op.MIN, found + 2**power, last)
        found = where(index_at(probe) <= wanted, probe, found)
    return apply(Op.EQ, index_at(found), wanted)
