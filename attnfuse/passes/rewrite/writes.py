"""Cache writes as address maps on the tensor that owns the memory.

    k_cache = pool[layer, 0]; k_cache.index_copy_(2, positions, k)
    v_cache = pool[layer, 1]; v_cache.index_copy_(2, positions, v)
        ->  attnfuse.kv_update(program, [pool], [k, v, positions])

A write through a view makes Inductor copy the whole pool, and a mutating op that is handed a view
can write at the wrong offset. So only whole graph inputs are ever handed over.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from attnfuse.ir import expr
from attnfuse.ir.expr import DTYPE_NAMES, Operand
from attnfuse.ir.integers import are_disjoint
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Store, Update
from attnfuse.ir.traversal import find
from attnfuse.passes.capture.record import derive, derive_write
from attnfuse.passes.capture.trace import AtenOp, Trace, Value
from attnfuse.passes.indexing import views
from attnfuse.passes.indexing.gathers import SCATTERS
from attnfuse.passes.indexing.indices import Grid, Space, Split
from attnfuse.passes.indexing.sizes import Sizes
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.operands import Call, Operands
from attnfuse.passes.recognise.reader import Reader, Role
from attnfuse.passes.rewrite import overlaps
from attnfuse.passes.rewrite.liveness import Liveness

_SOURCES = {"copy": "src", "index_copy": "source", "scatter": "src", "index_put": "values"}


@dataclass(eq=False)
class Write:
    originals: list[AtenOp]  # the new op runs in the place of the last
    replacement: AtenOp
    call: Call | None  # None for PyTorch's own write on the base tensor
    decline: Decline | None = None  # why the fused op was not safe


def is_cache_write(op: AtenOp, beside_attention: bool) -> bool:
    if op.pure_name not in _SOURCES or len(op.written) != 1 or op.written[0] is not op.args[0]:
        return False
    target, source = op.written[0], op.named.get(_SOURCES[op.pure_name])
    if not isinstance(source, Value) or op.named.get("accumulate") or op.named.get("reduce"):
        return False
    dtypes = {target.dtype, source.dtype}
    floats = all(dtype.is_floating_point for dtype in dtypes) and torch.float64 not in dtypes
    is_quantised = dtypes in ({torch.int8}, {torch.uint8})
    plain = (floats or is_quantised) and dtypes <= DTYPE_NAMES.keys() and len(target.root.sizes) > 1
    if not plain or target.root.op is not None or not target.storage.is_input:
        return False
    # A graph break can part a cache write from its attention. Inductor would still copy a pool
    # that is written through a view.
    partial = len(target.root.sizes) > 2 and (op.pure_name != "copy" or target.parent is not None)
    return not target.storage.requires_grad and (beside_attention or partial)


def rewrite_writes(
    trace: Trace, sizes: Sizes, writes: list[AtenOp], delays: dict[AtenOp, AtenOp], live: Liveness
) -> list[Write]:
    """Pair each write with the next where one launch can do both, as for a key and a value."""
    done: list[Write] = []
    pending = list(writes)
    while pending:
        paired = len(pending) > 1 and _can_join(trace, pending[0], pending[1], delays, live)
        for count in (2, 1)[not paired :]:
            try:
                last = pending[count - 1]
                done.append(_rewrite(trace, sizes, pending[:count], delays.get(last, last)))
                break
            except Decline:
                continue
        del pending[:count]
    return done


def _can_join(
    trace: Trace, first: AtenOp, second: AtenOp, delays: dict[AtenOp, AtenOp], live: Liveness
) -> bool:
    """Whether the first write can wait for the second."""
    cache = first.written[0].storage
    between = [op for op in trace.ops[first.time + 1 : second.time] if op in live.ops]
    read = (value.storage for op in between if not op.is_view for value in op.inputs)
    unread = live.replaced.isdisjoint(between) and cache not in read
    independent = all(v.storage is not cache for v in second.inputs if v is not second.written[0])
    same_device = first.written[0].device == second.written[0].device
    return unread and independent and same_device and delays.get(first) is delays.get(second)


def _rewrite(trace: Trace, sizes: Sizes, ops: list[AtenOp], at: AtenOp) -> Write:
    """`at` is where the new op will really run: all that it reads must be unchanged until then."""
    aliased = any(len(op.written[0].storage.roots) > 1 for op in ops)
    if aliased and len(ops) > 1:
        raise Decline(Reason.TWO_NATIVE_WRITES)
    grids = [Grid(sizes.shape(_written_shape(trace, op))) for op in ops]
    if any(0 in pieces for grid in grids for pieces in grid.pieces):
        raise Decline(Reason.EMPTY_WRITE)
    stops = {value for op in ops for value in _copies_of(op.written[0], op)}
    for _ in range(16):
        space = Space(sizes)
        reader = Reader(Operands(trace, space, at, ops[0].written[0].device), stops)
        try:
            stores = [
                _store(reader, op, grid, f"s{n}") for n, (op, grid) in enumerate(zip(ops, grids))
            ]
        except Split as request:
            for grid in grids:
                grid.split(request)
            continue
        if aliased:
            return _native(reader, ops[0], stores[0])
        return _fused(reader, ops, stores)
    raise Decline(Reason.TANGLED)


def _written_shape(trace: Trace, op: AtenOp) -> Value:
    """A value with the shape of what is written."""
    if op.pure_name != "index_put":
        return op.named[{"copy": "self", "index_copy": "source", "scatter": "index"}[op.pure_name]]
    if any(
        index is not None and index.dtype not in (torch.int64, torch.int32) for index in op.args[1]
    ):
        raise Decline(Reason.BOOLEAN_INDEX)
    return derive(trace, torch.ops.aten.index.Tensor, op.args[0], op.args[1])


def _copies_of(cache: Value, before: AtenOp) -> list[Value]:
    """A source must not be traced back into the cache that is being written."""
    return [value for op in cache.storage.reads if op.time < before.time for value in op.outputs]


def _store(reader: Reader, op: AtenOp, grid: Grid, name: str) -> Store:
    space, view = reader.space, op.written[0]
    point = grid.lay_out(space, name)
    axes = tuple(axis for axes in grid.axes for axis in axes)
    reader.features = set(axes[-1:])
    source = op.named[_SOURCES[op.pure_name]]
    if source.storage is view.storage:
        raise Decline(Reason.WRITTEN_FROM_ITSELF)
    if op.pure_name == "index_copy" and len(source.sizes) != len(view.sizes):
        raise Decline(Reason.SCALAR_INDEX)
    # A cast is left to the store only if the cache's dtype is the one that it casts to.
    role = Role.STORED if source.dtype == view.dtype else Role.QUANTISED
    padded = (*[space.along(expr.ZERO)] * (len(source.sizes) - len(point)), *point)
    value = reader.argument(op, source, padded, role)
    if op.pure_name in SCATTERS:
        point = SCATTERS[op.pure_name](
            space, op, point, lambda index, at: reader.read(index, at, op.time)
        )
    return Store(
        axes, reader.operands.load(view.root, views.to_root(space, view, point, True), None), value
    )


def _fused(reader: Reader, ops: list[AtenOp], stores: list[Store]) -> Write:
    if len(stores) > 1 and not are_disjoint(stores[0].target, stores[1].target):
        raise Decline(Reason.OVERLAPPING_WRITES)
    names: dict[Operand | str, str] = {store.target.value: "cache" for store in stores}
    for store in stores:
        for node in find(Op.LOAD, store.value):
            if node.kind == store.value.kind and node.axes:
                names.setdefault(node.value, "new")
    call = reader.operands.call(Update((), tuple(stores)), names)
    count = len(call.program.targets)
    ints = [reader.sizes.symint(size) for size in call.ints]
    caches, sources = list(call.values[:count]), list(call.values[count:])
    op = derive_write(
        reader.operands.trace, torch.ops.attnfuse.kv_update, call.text, caches, sources, ints
    )
    return Write(ops, op, call)


def _native(reader: Reader, op: AtenOp, store: Store) -> Write:
    operands, cache = reader.operands, op.written[0].root
    indices = [operands.tabulate(index, store.axes, expand=False) for index in store.target.args]
    values = operands.tabulate(store.value, store.axes)
    if overlaps.is_computed_from(values, cache.storage):
        values = overlaps.snapshot(operands.trace, values)

    def put(cache: Tensor, indices: list[Tensor], values: Tensor) -> None:
        indices = torch.broadcast_tensors(*indices, values)[:-1]
        torch.ops.aten.index_put_(cache, indices, values.to(cache.dtype))

    replacement = derive_write(operands.trace, put, cache, indices, values)
    return Write([op], replacement, None, Decline(Reason.SHARED_STORAGE))
