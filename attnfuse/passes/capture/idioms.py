"""Pairs of operators that the trace spells as one. A rule declines by returning NotImplemented.

exp(log_softmax(x))             ->  softmax(x)
sum(a[..., None] * b, dim)      ->  a matrix product
sum(mean(weights, heads), keys) ->  mean(sum(weights, keys), heads)
"""

import itertools
import string
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from attnfuse.compat import dispatch, dynamo
from attnfuse.compat.symints import guess_of
from attnfuse.passes.capture.trace import PRODUCTS, SOFTMAXES, AtenOp, Value

_REACH = 8


def _softmax(first: AtenOp, second: AtenOp) -> Tensor:
    return dispatch.softmax(first.args[0].fake, *first.args[1:])


def _product(first: AtenOp, second: AtenOp) -> Tensor:
    dims, result = second.named.get("dim") or [], second.args[0]
    factors = [x for x in first.args if isinstance(x, Value) and x.dtype == result.dtype]
    rank = len(result.sizes)
    if len(factors) != 2 or len(dims) != 1 or second.named["dtype"] or not 1 < rank < 26:
        return NotImplemented
    spans = [{d for d in range(-len(x.sizes), 0) if str(x.sizes[d]) != "1"} for x in factors]
    dim, whole = dims[0] % rank - rank, spans[0] | spans[1]
    if dim not in spans[0] & spans[1] or spans[0] == spans[1] or not result.dtype.is_floating_point:
        return NotImplemented
    if any(span == whole and _is_weights(x, _REACH) for x, span in zip(factors, spans)):
        return NotImplemented  # the sum of masked scores or weights
    letters = string.ascii_lowercase[:rank]
    inputs = ",".join(letters[rank - len(x.sizes) :] for x in factors)
    summed = torch.einsum(
        f"{inputs}->{letters.replace(letters[dim], '')}", *(x.fake for x in factors)
    )
    return summed.unsqueeze(dim) if second.named["keepdim"] else summed


def _within_maps_first(first: AtenOp, second: AtenOp) -> Tensor:
    """A kernel reduces along the keys or the queries, so that comes before other axes."""
    source, rank = first.args[0], len(first.args[0].sizes)
    if rank < 3 or not (source.dtype.is_floating_point and _is_weights(source, _REACH)):
        return NotImplemented
    if not first.named.get("dim") or any(op.named.get("dtype") for op in (first, second)):
        return NotImplemented
    across = {dim % rank for dim in first.named["dim"]}
    left = [dim for dim in range(rank) if first.named["keepdim"] or dim not in across]
    if max(across) >= rank - 2:
        return NotImplemented
    within = {left[dim] for dim in second.named.get("dim") or range(len(left))}
    if max(within) < rank - 2 or within & across:
        return NotImplemented
    keeps = second.named.get("keepdim", False)
    left = [dim for dim in range(rank) if keeps or dim not in within]
    reduced = getattr(torch, second.name)(source.fake, sorted(within), keeps)
    return getattr(torch, first.name)(reduced, [*map(left.index, across)], first.named["keepdim"])


def _is_weights(value: Value, reach: int) -> bool:
    if value.op is not None and value.op.name == "bmm":  # scores are larger than their factors
        features, *sides = map(guess_of, (value.op.args[0].sizes[-1], *value.sizes[-2:]))
        if features < min(sides):
            return True
    ops = [op for op in (value.op, *value.storage.writes) if op and op.name not in PRODUCTS]
    return reach > 0 and any(
        op.pure_name in (*SOFTMAXES, "exp") or any(_is_weights(x, reach - 1) for x in op.inputs[:2])
        for op in ops[:2]
    )


_IDIOMS: dict[tuple[str, str], Callable[[AtenOp, AtenOp], Any]] = {
    ("_log_softmax", "exp"): _softmax,
    ("mul", "sum"): _product,
    **dict.fromkeys(itertools.product(("sum", "mean"), ("sum", "mean")), _within_maps_first),
    ("amax", "amax"): _within_maps_first,
}


def respell(second: AtenOp) -> Tensor:
    """The result of `second`, computed from the arguments of the op that made its input."""
    between = second.args[0] if second.args else None
    first = between.op if isinstance(between, Value) else None
    if first is None or (first.name, second.name) not in _IDIOMS or "out" in second.kwargs:
        return NotImplemented
    writes = (op for value in (*first.inputs, *first.outputs) for op in value.storage.writes)
    if first.time < 0 or any(op.time > first.time for op in writes):
        return NotImplemented
    if first.grad_enabled != second.grad_enabled:
        return NotImplemented
    if first.owner is not second.owner and _has_other_readers(first.owner):  # it is computed anyway
        return NotImplemented
    return _IDIOMS[first.name, second.name](first, second)


def _has_other_readers(node: fx.Node | None) -> bool:
    readers = [] if node is None else [dynamo.example(user) for user in node.users]
    return sum(bool(dispatch.tensors_in(example)) for example in readers) > 1
