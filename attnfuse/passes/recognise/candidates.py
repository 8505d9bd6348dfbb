"""Where attention may be: the products that a softmax feeds, and how far their results reach."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from attnfuse.passes.capture.trace import OPAQUE, PRODUCTS, SOFTMAXES, AtenOp, Storage, Trace, Value
from attnfuse.passes.indexing import views
from attnfuse.passes.recognise.reader import RULES
from attnfuse.passes.recognise.rules.formulas import FORMULAS
from attnfuse.passes.recognise.rules.reductions import matrices

_REACH = 24  # operators between the steps of one attention
_STATISTICS = ("sum", "amax", "max", "logsumexp")
_RELAYOUTS = (*views.RESHAPES, *views.PERMUTES, "clone", "alias", "_to_copy")


@dataclass
class Flow:
    """What a storage's contents were computed from, within reach: each op and its distance."""

    products: dict[AtenOp, int] = field(default_factory=dict)
    weights: dict[AtenOp, int] = field(default_factory=dict)  # softmaxes, and exps of scores
    statistics: dict[AtenOp, int] = field(default_factory=dict)
    from_outside: bool = False  # an input, with no product since
    untraced: AtenOp | None = None  # the last opaque op, with no product since


@dataclass(frozen=True)
class Candidate:
    product: AtenOp
    side: int  # which of its matrices holds the weights
    weights: tuple[AtenOp, ...]


class Survey:
    def __init__(self, trace: Trace) -> None:
        self.flows: dict[Storage, Flow] = {}
        self.candidates: list[Candidate] = []
        self.softmaxes: dict[AtenOp, Flow] = {}  # with what feeds each
        self.lost: dict[
            AtenOp, AtenOp
        ] = {}  # a softmax: the output or opaque op that takes its weights
        for op in trace.ops:
            if not op.is_view:
                self._visit(op)

    def flow(self, value: Value) -> Flow:
        return self.flows.get(value.storage) or Flow(from_outside=value.storage.is_input)

    def is_linear_attention(self, softmax: AtenOp) -> bool:
        """Whether it weighs a product of other weights, or the other way round."""
        pairs = itertools.permutations(self.candidates, 2)
        return any(
            softmax in (*first.weights, *second.weights)
            and first.product in self.flow(matrices(second.product)[1 - second.side]).products
            for first, second in pairs
        )

    def _visit(self, op: AtenOp) -> None:
        flow = Flow()
        for source in map(self.flow, op.inputs):
            flow.from_outside |= source.from_outside
            flow.untraced = flow.untraced or source.untraced
            for name in ("products", "weights", "statistics"):
                for origin, distance in getattr(source, name).items():
                    if distance < _REACH:
                        getattr(flow, name).setdefault(origin, distance + 1)
        if op.name in PRODUCTS:
            for side, matrix in enumerate(matrices(op)):
                if self.flow(matrix).weights:
                    self.candidates.append(Candidate(op, side, tuple(self.flow(matrix).weights)))
            flow = Flow({op: 0})
        elif op.name in SOFTMAXES or (op.pure_name == "exp" and flow.products):
            self.softmaxes[op] = flow
            flow = Flow(flow.products, {**flow.weights, op: 0} if op.name == "exp" else {op: 0})
        elif op.name in _STATISTICS:
            flow = Flow(flow.products, statistics={op: 0})
        elif op.name == OPAQUE:
            self.lost = dict.fromkeys(flow.weights, op) | self.lost
            for value in op.outputs:
                self.flows[value.storage] = replace(self.flow(value), untraced=op)
            return
        elif op.pure_name not in RULES:  # the weights of a top-k router are not attention's
            flow.weights = flow.weights if _keeps_shape(op) else {}
        for value in op.outputs + op.written:
            self.flows[value.storage] = flow

    def roots(self, product: AtenOp) -> Iterator[Value]:
        """The values that an op could stand in for, furthest first.

        Taking in a later transpose or cast saves a copy. Taking in a division by the sum of the
        weights is what frees a hand-written softmax from its scores.
        """
        value = product.outputs[0]
        chain = [value]
        while len(value.users) == 1 and self._continues(value.users[0], value):
            value = value.users[0].outputs[0]
            if value.parent is None:
                chain.append(value)
        yield from reversed(chain)

    def _continues(self, op: AtenOp, value: Value) -> bool:
        if op.written or len(op.outputs) != 1 or op.grad_enabled != (value.op or op).grad_enabled:
            return False
        if op.name in _RELAYOUTS:
            return op.outputs[0].dtype.is_floating_point and op.outputs[0].device == value.device
        others = [self.flow(other) for other in op.inputs if other is not value]
        same_rank = len(op.outputs[0].sizes) == len(value.sizes)
        return (
            op.name in FORMULAS
            and same_rank
            and any(flow.statistics and flow.products for flow in others)
        )


def _keeps_shape(op: AtenOp) -> bool:
    return bool(op.inputs) and all(len(v.sizes) == len(op.inputs[0].sizes) > 2 for v in op.outputs)
