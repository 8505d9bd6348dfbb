"""From a weight's factors to the ops that compute its attention in linear time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnfuse.ir.expr import ONE, Expr
from attnfuse.ir.intervals import Interval
from attnfuse.ir.primitives import Op
from attnfuse.ir.recurrence import Mode
from attnfuse.ir.traversal import find
from attnfuse.passes.capture.record import derive
from attnfuse.passes.capture.trace import Value
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.reader import Reader
from attnfuse.passes.recognise.states.distances import Distance
from attnfuse.passes.recognise.states.factors import Factors

_NOT_YET_A_NUMBER = frozenset({Op.OUTPUT, Op.SOFTMAX, Op.REDUCE, Op.NAN_TO_ZERO, Op.LISTED})
# A GPU takes the tokens one by one, which only beats its matrix units on a long sequence.
_FEWEST_ON_A_GPU = 32768


@dataclass(frozen=True)
class StateCall:
    result: Value
    axes: list[Expr]  # of the result
    factors: Factors
    value: Expr
    mode: Mode | None  # None where there is no mask, and the two products change places


def call_for(
    reader: Reader,
    position: Expr | None,
    axes: Sequence[Expr],
    weight: Expr,
    value: Expr,
    solves: Interval | None = None,
) -> StateCall:
    """Of sum(weight * value) over the keys. With `solves`, the span of a triangular system's
    distances, it is that system's solution for `value`. Raises Decline."""
    key, operands, sizes = reader.key, reader.operands, reader.sizes
    if key is None or position is None or (weight.ops | value.ops) & _NOT_YET_A_NUMBER:
        raise Decline(Reason.NO_STATE)
    if operands.at.owner in operands.trace.transforms or operands.delayed_writes(weight, value):
        raise Decline(Reason.NO_STATE)
    distance = Distance(position, key)
    # The mask may stand inside a sum over the features.
    sums = (p.args[1] for p in find(Op.DOT, weight) if is_by_feature(p, key))
    span = solves or next(filter(None, map(distance.seen, (weight, *sums))), None)
    factors = Factors(distance, span or (-math.inf, math.inf))
    factors.take(weight)
    assert factors.feature is not None
    queries, keys = reader.space.extents[position], reader.space.extents[key]
    mode = span and Mode(reverse=span[1] <= 0, strict=0 not in span, solves=bool(solves))
    is_square = mode is not None and sizes.never_negative(-abs(queries - keys))
    if not (is_square or (mode is None and not factors.decays)):
        raise Decline(Reason.NO_STATE)
    if (mode and mode.reverse and factors.has_segments) or position in value.axes:
        raise Decline(Reason.NO_STATE)
    if factors.kept and not all(_is_a_running_sum(reader, x) for _, x in factors.levels):
        raise Decline(Reason.NO_STATE)  # at a hidden token, a timestamp may be anything
    # Eager's gradient of these is exact for any gate, where its `cumsum` loses a small one's.
    if mode and (factors.has_segments or factors.has_powers) and operands.is_learnt(factors.gate):
        parts = [factors.gate, *(x for pair in factors.levels for x in pair)]
        if mode.reverse or any(factors.feature in x.axes for x in parts):
            raise Decline(Reason.NO_STATE)
        mode = mode._replace(exact_gates=True)
    features = [axis for axis in axes if axis in value.axes - weight.axes][-1:]
    batch = [a for a in axes if a in weight.axes | value.axes and a not in (position, *features)]
    if not (_has_no_other_kernel(weight, key) or _pays(reader, factors, features, mode)):
        raise Decline(Reason.STATE_IS_SLOWER)

    def table(x: Expr, along: Expr, *last: Expr) -> Value:
        # Without a mask, heads that share their keys share one state too.
        found = operands.tabulate(x, [*batch, along, *last], expand=False)
        shape = [sizes.symint(reader.space.extents[a]) for a in (*batch, along, *last)]
        shape = [-1] * len(batch) + shape[len(batch) :] if mode is None else shape
        return derive(operands.trace, lambda t: t.expand(shape)[(..., *[None] * (not last))], found)

    q, k = table(factors.query, position, factors.feature), table(factors.key, key, factors.feature)
    v, gate = table(value, key, *features), None
    if mode is None:
        result = derive(operands.trace, torch.ops.attnfuse.unmasked_linear_attention, q, k, v)
    else:
        parts = [factors.gate, *(x for pair in factors.levels for x in pair)]
        width = [factors.feature] * any(factors.feature in x.axes for x in parts)
        gates = [table(x, position, *width) for x in parts] if factors.decays else []
        gate = derive(operands.trace, _gate, mode.reverse, *gates) if gates else None
        result = derive(operands.trace, _carried, mode, q, k, v, gate)
    if not features:
        result = derive(operands.trace, lambda x: x.squeeze(-1), result)
    return StateCall(result, [*batch, position, *features], factors, value, mode)


def _is_a_running_sum(reader: Reader, level: Expr) -> bool:
    tensor = reader.operands.values[level.value].root if level.op == Op.LOAD else None
    return bool(tensor and tensor.op and tensor.op.name == "cumsum" and not tensor.storage.writes)


def _has_no_other_kernel(weight: Expr, key: Expr) -> bool:
    return Op.SEGMENT_SUM in weight.ops or is_by_feature(weight, key)


def is_by_feature(weight: Expr, key: Expr) -> bool:
    """Whether a sum over the features is not a product of a query's side and a key's."""
    return any(p.args[2] is ONE and key in p.args[1].axes for p in find(Op.DOT, weight))


def _pays(reader: Reader, factors: Factors, features: list[Expr], mode: Mode | None) -> bool:
    """By the sizes of this call, and with no guard: either way is right for any length."""
    assert factors.feature is not None
    extents = [reader.space.extents[a] for a in (*factors.distance, factors.feature, *features)]
    queries, keys, inner, outer = (*reader.sizes.examples(extents), 1)[:4]
    if mode is None:
        return queries * keys * (inner + outer) >= 4 * (queries + keys) * inner * outer
    if reader.operands.device.type != "cpu":
        return reader.operands.device.type == "cuda" and keys >= _FEWEST_ON_A_GPU
    is_fixed = isinstance(extents[0], int)
    fewest = max(3 * inner, 192) if factors.decays or mode.solves else max(6 * inner, 256)
    return not is_fixed or keys >= fewest


def _gate(is_reversed: bool, gate: Tensor, *levels: Tensor) -> Tensor:
    for scale, level in zip(levels[::2], levels[1::2]):
        earlier = (torch.arange(level.shape[-2], device=level.device) - 1).clamp(min=0)
        gate = gate + scale * (level - level.index_select(-2, earlier))
    return -gate if is_reversed else gate


def _carried(mode: Mode, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None) -> Tensor:
    given = [x if x is None else x[None].flatten(0, -3) for x in (q, k, v, gate)]
    return torch.ops.attnfuse.linear_attention(*given, None, list(mode))[0].view(v.shape)
