"""Where attention may be: the products that weights feed, and how far their results reach."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from torch import nn

from attnfuse.compat import dynamo
from attnfuse.compat.symints import guess_of
from attnfuse.passes.capture.trace import OPAQUE, PRODUCTS, SOFTMAXES, AtenOp, Storage, Trace, Value
from attnfuse.passes.indexing import views
from attnfuse.passes.recognise import rules  # noqa: F401  (it fills RULES)
from attnfuse.passes.recognise.reader import RULES
from attnfuse.passes.recognise.rows import STATISTICS
from attnfuse.passes.recognise.rules.formulas import FORMULAS
from attnfuse.passes.recognise.rules.reductions import matrices

_REACH = 24  # operators between the steps of one attention
_NEAR = 10  # and between those of one formula
FEWEST_KEYS = 8  # of attention with no softmax; fewer are a chain of small matrices
_LINEAR = ("mul", "div", "add", "sub", "neg")
_OF_PATTERNS = ("cumsum", "scatter")  # their rules read masks and decays, and never weights
_OTHER_SCORES = ("_cdist_forward", "convolution")  # they make scores, but by no product
_RELAYOUTS = (*views.RESHAPES, *views.PERMUTES, "clone", "alias", "_to_copy")


@dataclass
class Flow:
    """What a storage's contents were computed from, within reach: each op and its distance."""

    products: dict[AtenOp, int] = field(default_factory=dict)
    weights: dict[AtenOp, int] = field(default_factory=dict)  # softmaxes, and exps of scores
    statistics: dict[AtenOp, int] = field(default_factory=dict)
    from_outside: bool = False  # an input, with no product since
    untraced: AtenOp | None = None  # the last opaque op, with no product since
    maker: AtenOp | None = None  # the last of _OTHER_SCORES, with no product since
    # The last op since a product that does more than scale, add or copy.
    nonlinear: AtenOp | None = None


@dataclass(frozen=True)
class Candidate:
    product: AtenOp
    side: int  # which of its matrices holds the weights
    weights: tuple[AtenOp, ...]  # the softmaxes; without one, the op that makes the weights
    makes_scores: bool = False  # there are no values, and the product is that of the scores
    is_by_feature: bool = False  # `weights` holds a sum over a tensor of queries x keys x features


class Survey:
    def __init__(self, trace: Trace) -> None:
        self.flows: dict[Storage, Flow] = {}
        self.candidates: list[Candidate] = []
        self.softmaxes: dict[AtenOp, Flow] = {}  # with what feeds each
        self.statistics: dict[AtenOp, Flow] = {}
        self.fed_back: set[AtenOp] = set()  # statistics that meet each score again
        self.unnormalised: dict[AtenOp, bool] = {}  # whether each is surely attention
        self.lost: dict[
            AtenOp, AtenOp
        ] = {}  # a softmax: the output or opaque op that takes its weights
        for op in trace.ops:
            if not op.is_view:
                self._visit(op)

    def flow(self, value: Value) -> Flow:
        return self.flows.get(value.storage) or Flow(from_outside=value.storage.is_input)

    def sources(self, candidate: Candidate) -> set[AtenOp]:
        """The products that its weights come from."""
        if candidate.makes_scores:
            return {candidate.product}
        return set(self.flow(matrices(candidate.product)[candidate.side]).products)

    def is_linear_attention(self, softmax: AtenOp) -> bool:
        """Whether it is a feature map, or weighs a product of other weights, or the reverse."""
        mapped = {
            c.product for c in self.candidates if softmax in c.weights and self._weighs_features(c)
        }
        if any(mapped & self.sources(c) for c in self.candidates):
            return True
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
            flow.untraced, flow.nonlinear = (
                flow.untraced or source.untraced,
                flow.nonlinear or source.nonlinear,
            )
            flow.maker = flow.maker or source.maker
            for name in ("products", "weights", "statistics"):
                for origin, distance in getattr(source, name).items():
                    if distance < _REACH:
                        getattr(flow, name).setdefault(origin, distance + 1)
        if op.pure_name in FORMULAS:
            size = elements((op.outputs or op.written)[0])
            self.fed_back.update(x for x in flow.statistics if elements(x.args[0]) <= size)
        if op.name in PRODUCTS:
            for side, matrix in enumerate(matrices(op)):
                if (total := _sum_of_pairs(matrix)) and not is_a_linear_layer(op):
                    self.candidates.append(Candidate(op, side, (total,), is_by_feature=True))
                elif self.flow(matrix).weights:
                    self.candidates.append(Candidate(op, side, tuple(self.flow(matrix).weights)))
                else:
                    self._consider(op, side, self.flow(matrix))
            flow = Flow({op: 0})
        elif op.name in SOFTMAXES or (op.pure_name == "exp" and flow.products):
            self.softmaxes[op] = flow
            flow = Flow(flow.products, {**flow.weights, op: 0} if op.name == "exp" else {op: 0})
        elif op.name in STATISTICS and len(op.inputs) == 1:
            self.statistics[op] = flow
            flow = Flow(flow.products, statistics={op: 0})
        elif op.name == OPAQUE:
            self.lost = dict.fromkeys(flow.weights, op) | self.lost
            for value in op.outputs:
                self.flows[value.storage] = replace(self.flow(value), untraced=op)
            return
        elif (
            op.pure_name not in RULES or op.pure_name in _OF_PATTERNS
        ):  # the weights of a top-k router are not attention's
            flow.weights = flow.weights if _keeps_shape(op) else {}
            flow.maker = op if op.name in _OTHER_SCORES else flow.maker
        is_linear = op.pure_name in (*_LINEAR, *_RELAYOUTS, *PRODUCTS, *STATISTICS)
        is_linear &= op.pure_name != "mul" or len(op.inputs) == 1  # a mask or a decay counts
        flow.nonlinear = op if flow.products and not is_linear else flow.nonlinear
        for value in op.outputs + op.written:
            self.flows[value.storage] = flow

    def _consider(self, product: AtenOp, side: int, flow: Flow) -> None:
        """Two products in a row are attention with no softmax, unless they are a perceptron's."""
        weights, values = matrices(product)[side], matrices(product)[1 - side]
        taken = {c.product for c in self.candidates if not self._weighs_features(c)}
        for first in flow.products.keys() - taken:
            keys, features = (guess_of(matrices(op)[0].sizes[-1]) for op in (product, first))
            is_whole = elements(weights) % max(elements(first.outputs[0]), 1) == 0
            if not is_whole or keys < FEWEST_KEYS or any(map(is_a_linear_layer, (first, product))):
                continue
            # Without a batch, only the usual layout of keys and values sets attention apart.
            is_flat = len(weights.sizes) == 2 or len(first.outputs[0].sizes) == 2
            is_usual = (
                side == 0 and _is_transposed(matrices(first)[1]) and not _is_transposed(values)
            )
            if (keys > features or flow.nonlinear) and (is_usual or not is_flat):
                self.candidates.append(Candidate(product, side, (flow.nonlinear or first,)))
                self.unnormalised[flow.nonlinear or first] = keys > features and is_usual
                return

    def _weighs_features(self, candidate: Candidate) -> bool:
        """Whether its softmax is a feature map, as in `q.softmax(-1) @ k.softmax(-1).mT`."""
        flows = [self.softmaxes.get(op) for op in candidate.weights]
        return all(flow and all(map(is_a_linear_layer, flow.products)) for flow in flows)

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

    def _sums_pairs(self, flow: Flow) -> bool:
        sums = {c.weights[0] for c in self.candidates if c.is_by_feature}
        return any(behind(op.inputs[0], sums.__contains__) for op in flow.statistics)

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
            and any(
                flow.statistics and (flow.products or self._sums_pairs(flow)) for flow in others
            )
        )


def behind(value: Value, is_wanted: Callable[[AtenOp], bool]) -> set[AtenOp]:
    """The nearest such ops that it is computed from, with no product or softmax between."""
    found, latest = set[AtenOp](), {value}
    for _ in range(_NEAR):
        makers = {each.root.op for each in latest if each.root.op}
        found |= set(filter(is_wanted, makers))
        passed = (x for x in makers - found if x.name not in (*PRODUCTS, *SOFTMAXES, OPAQUE))
        latest = {each for op in passed for each in op.inputs}
    return found


def pairs_features(op: AtenOp) -> bool:
    """As `q[:, None, :] * k[None, :, :]` does."""
    if op.name not in ("mul", "sub") or len(op.inputs) != 2:
        return False
    if any(len(x.sizes) < 3 for x in op.inputs):
        return False
    first, second = ([guess_of(size) for size in x.sizes[-3:]] for x in op.inputs)
    spans = {(a >= FEWEST_KEYS, b >= FEWEST_KEYS) for a, b in zip(first[:2], second[:2])}
    return spans == {(True, False), (False, True)} and first[2] == second[2] > 1


def _sum_of_pairs(weights: Value) -> AtenOp | None:
    """The op that sums a tensor of queries x keys x features, with a decay, to the weights."""

    def is_a_sum(op: AtenOp) -> bool:
        return op.name == "bmm" or (op.name == "sum" and len(op.named.get("dim") or ()) == 1)

    for total in sorted(behind(weights, is_a_sum), key=lambda op: op.time):
        decays = (op for x in total.inputs for op in behind(x, lambda op: op.name == "exp"))
        is_whole = elements(total.outputs[0]) == elements(weights)
        if is_whole and any(behind(op.inputs[0], pairs_features) for op in decays):
            return total
    return None


def is_a_linear_layer(product: AtenOp) -> bool:
    """Whether one of its matrices is a parameter, or a cast or a copy of one."""
    for value in (matrix.root for matrix in matrices(product)):
        while value.op is not None and value.op.name in (*_RELAYOUTS, "index", "index_select"):
            value = value.op.inputs[0].root
        if isinstance(dynamo.example(value.node), nn.Parameter):
            return True
    return False


def elements(value: Value) -> int:
    return math.prod(map(guess_of, value.sizes))


def _is_transposed(matrix: Value) -> bool:
    """Through the copy that a batched product may make of it."""
    maker = matrix.root.op
    source = maker.inputs[0] if maker is not None and maker.name == "clone" else matrix
    return guess_of(source.strides[-1]) > guess_of(source.strides[-2])


def _keeps_shape(op: AtenOp) -> bool:
    return bool(op.inputs) and all(len(v.sizes) == len(op.inputs[0].sizes) > 2 for v in op.outputs)
