"""The tuples that device functions take. Triton reserves the field names `values` and `type`."""

from typing import NamedTuple

import triton.language as tl
from triton.language import tensor


class BatchEntry(NamedTuple):
    args: tl.tuple  # the call's tensors and numbers, which only generated code takes apart
    at: tl.tuple  # its coordinate on each batch axis
    row_count: tensor
    key_count: tensor


class Positions(NamedTuple):
    """Rows, keys or features: one side of a tile."""

    exists: tensor  # false in the lanes that pad the tile
    at: tl.tuple  # a coordinate on each axis; for keys, then the page ids that were fetched early


class Resident(NamedTuple):
    """The rows or keys that a program keeps, while it loops over tiles of the others."""

    entry: BatchEntry
    lanes: Positions  # as a column
    sides: tl.tuple  # their side of each matrix product, [lanes, features]


class TileRange(NamedTuple):
    start: tensor
    stop: tensor


class RowState(NamedTuple):
    top: tensor  # each row's largest score
    totals: tl.tuple  # of its reductions, measured from that
    output: tensor  # its weighted values, measured from that too
