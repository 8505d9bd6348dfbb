"""A mask that is scattered from indices is a gather: each query walks its own list of keys.

softmax(where(listed(j), s[j], -inf)) @ v   ->   softmax(s[list[t]]) @ v[list[t]]
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse.ir.expr import TRUE, Expr, apply, where
from attnfuse.ir.integers import is_size
from attnfuse.ir.primitives import Op
from attnfuse.ir.transforms.visibility import ceiling_unless
from attnfuse.ir.traversal import find, substitute
from attnfuse.passes.indexing.indices import Space
from attnfuse.passes.indexing.sizes import tidy

# Rows that share their keys take them as a matrix, which is this much cheaper for each score.
_COST_OF_A_LIST = 8


def listed_once(index: Tensor, dim: int, size: int) -> Tensor:
    """The same indices in order, with -1 in the place of each repeat."""
    ordered = torch.ops.attnfuse.checked_index(index, size, "").int().sort(dim).values
    place = torch.arange(index.shape[dim], device=index.device)
    is_first = (place == 0).view([-1 if n == dim else 1 for n in range(index.ndim)])
    earlier = ordered.index_select(dim, (place - 1).clamp(min=0))
    return torch.where(is_first | (ordered != earlier), ordered, -1)


class KeyList(NamedTuple):
    axis: Expr  # along a query's list
    changes: dict[Expr, Expr]
    exists: Expr

    def score(self, x: Expr) -> Expr:
        return where(self.exists, self.other(x), -math.inf)

    def other(self, x: Expr) -> Expr:
        return substitute(x, self.changes)


def key_list(space: Space, score: Expr, key: Expr) -> KeyList | None:
    """For a softmax's score. The list may name keys, or blocks of keys."""
    found = find(Op.LISTED, score)
    # Under a finite fill, a row with no other key would average all the values.
    if len(found) != 1 or ceiling_unless(score, key, found[0]) > -math.inf:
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
    axis = space.axis("listed", count)
    block = substitute(index, {entry: axis // width})
    at = block * width + axis % width
    nearest = apply(Op.MAX, apply(Op.MIN, at, space.scalar(tidy(keys - 1))), 0)
    return KeyList(axis, {found[0]: TRUE, key: nearest}, (block >= 0) & (at < key.size))
