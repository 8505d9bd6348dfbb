"""Copies of a written input that Inductor must not drop.

    pool[1:] = pool[:-1].clone()    ->  pool[1:] = attnfuse.snapshot(pool[:-1].clone())
    pool[i] = x; return pool.clone()    ->  pool[i] = x; return attnfuse.snapshot(pool).clone()

Without its clone, the first would read elements that its own loop has already written, and the
second would return the pool itself. Inductor cannot see into the op.
"""

from typing import Any

import torch

from attnfuse.compat.faults.dropped_copies import droppable
from attnfuse.passes.capture.record import derive, derive_write
from attnfuse.passes.capture.trace import OPAQUE, PRODUCTS, AtenOp, Storage, Trace, Value, map_tree

_BY_INDEX = ("index_", "scatter", "put", "masked_scatter")


def protect(trace: Trace, op: AtenOp) -> AtenOp | Value | None:
    """The same op on snapshots, or None if it needs none."""
    risky = _overwritten_sources(op) or _returned_sources(op)
    if not risky:
        return None

    def safe(value: Value) -> Value:
        return snapshot(trace, value) if value in risky else value

    def call(args: Any, kwargs: Any) -> Any:
        return op.target(*args, **kwargs)

    record = derive_write if op.written else derive
    return record(trace, call, *map_tree((op.args, op.kwargs), Value, safe))


def _overwritten_sources(op: AtenOp) -> list[Value]:
    if op.name == OPAQUE or op.outputs or not op.written or op.written != list(op.args[:1]):
        return []
    target = op.written[0]
    if not op.name.startswith(_BY_INDEX) and not (target.parent and target.storage.is_input):
        return []
    return [value for value in op.inputs if is_computed_from(value, target.storage)]


def _returned_sources(op: AtenOp) -> list[Value]:
    written = (v for v in op.inputs if v.storage.is_input and v.storage.version(op.time))
    return [value for value in written if _is_returned_by(op, value)]


def _is_returned_by(op: AtenOp, source: Value) -> bool:
    """Whether the graph returns a copy that `op` makes, or a copy of that."""
    results = op.written or op.outputs
    if op.is_view or len(results) != 1 or results[0].dtype != source.dtype:
        return False
    if op.pure_name not in droppable():
        return False
    copy = results[0].storage
    if copy.is_input or copy is source.storage or (op.name == "cat" and len(op.inputs) > 1):
        return False
    later = (reader for reader in copy.reads if reader.time > op.time)
    return copy.escapes or any(_is_returned_by(reader, results[0]) for reader in later)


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
