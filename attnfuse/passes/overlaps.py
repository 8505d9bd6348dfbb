"""Writes whose source was computed from the memory that they overwrite.

    pool[1:] = pool[:-1].clone()    ->  pool[1:] = attnfuse.snapshot(pool[:-1].clone())

Inductor would drop the clone, and read elements that its own loop has already written. It cannot
see into the op.
"""

from typing import Any

import torch

from attnfuse.passes.record import derive, derive_write
from attnfuse.passes.trace import OPAQUE, PRODUCTS, Op, Storage, Trace, Value, map_tree

_BY_INDEX = ("index_", "scatter", "put", "masked_scatter")


def protect(trace: Trace, op: Op) -> Op | None:
    """The same write from snapshots, or None if it needs none."""
    if op.name == OPAQUE or op.outputs or not op.written or op.written != list(op.args[:1]):
        return None
    target = op.written[0]
    if not op.name.startswith(_BY_INDEX) and not (target.parent and target.storage.is_input):
        return None
    risky = [value for value in op.inputs if is_computed_from(value, target.storage)]
    if not risky:
        return None

    def safe(value: Value) -> Value:
        return snapshot(trace, value) if value in risky else value

    def write(args: Any, kwargs: Any) -> None:
        op.target(*args, **kwargs)

    return derive_write(trace, write, *map_tree((op.args, op.kwargs), Value, safe))


def snapshot(trace: Trace, value: Value) -> Value:
    return derive(trace, torch.ops.attnfuse.snapshot, value)


def is_computed_from(value: Value, storage: Storage) -> bool:
    """Through operators that Inductor could fuse with the write: a product ends the search."""
    seen, pending = {storage}, [value.storage]
    while pending:
        current = pending.pop()
        if current not in seen:
            seen.add(current)
            makers = [*(root.op for root in current.roots), *current.writes]
            fusible = [op for op in makers if op is not None and op.name not in PRODUCTS]
            pending += [source.storage for op in fusible for source in op.inputs]
            if storage in pending:
                return True
    return False
