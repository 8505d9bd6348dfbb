"""Why each softmax that survives a plan was left alone, and whether it is attention at all."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from attnfuse.compat import dispatch, dynamo
from attnfuse.compat.symints import guess_of
from attnfuse.passes.capture.trace import OPAQUE, SOFTMAXES, AtenOp, Trace, Value, values_in
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.candidates import (
    FEWEST_KEYS,
    Candidate,
    Flow,
    Survey,
    elements,
    is_a_linear_layer,
)
from attnfuse.passes.recognise.rules.reductions import matrices
from attnfuse.passes.rewrite.liveness import Liveness
from attnfuse.passes.rewrite.without_products import without_products

_FEWEST_GATED = 64  # rows; so many with so few keys are not those of a short sequence
_ATTENTION_CALLS = ("scaled_dot_product_attention", "multi_head_attention", "flex_attention")


@dataclass(frozen=True)
class Unfused:
    softmax: AtenOp
    decline: Decline
    is_attention: bool


def left_alone(
    trace: Trace, survey: Survey, live: Liveness, reasons: Mapping[AtenOp, Decline]
) -> list[Unfused]:
    found = [
        _traced(op, survey, reasons.get(op))
        for op in survey.softmaxes
        if op in live.ops and (op.name in SOFTMAXES or (op in reasons and _is_weights(op, survey)))
    ]
    plain = (op for op, is_sure in survey.unnormalised.items() if is_sure and op in live.ops)
    found += [
        Unfused(op, reasons[op], is_attention=True)
        for op in plain
        if op in reasons and reasons[op].reason != Reason.POSITIONS
    ]
    running = [op for op in trace.ops if op in live.ops and op not in live.replaced]
    listed = {site.softmax for site in found if site.is_attention}
    found = [_unless_a_gate(site, survey) for site in found]
    found += [
        Unfused(op, Decline(reason), is_attention=True)
        for op, reason in without_products(running)
        if op not in listed
    ]
    untraced = (op for op in trace.ops if op.name == OPAQUE)
    found += [_untraced(op) for op in untraced if _is_softmax_or_attention(op.describe())]
    return sorted(found, key=lambda site: site.softmax.time)


def _unless_a_gate(site: Unfused, survey: Survey) -> Unfused:
    """Many tokens that each mix a few branches, layers or residual streams."""
    source = site.softmax.inputs[0]
    items = source.sizes[site.softmax.named.get("dim", -1)] if source.sizes else 1
    is_few = isinstance(items, int) and 1 < items < FEWEST_KEYS
    uses = (use for use in survey.candidates if site.softmax in use.weights)
    shares_values = site.decline.reason != Reason.PREDICTED and any(
        guess_of(matrices(use.product)[use.side].sizes[-1 if use.side else -2]) >= _FEWEST_GATED
        for use in uses
    )
    is_many = elements(source) >= _FEWEST_GATED * items
    if site.is_attention and is_few and is_many and not shares_values:
        return Unfused(site.softmax, Decline(Reason.GATE, items), is_attention=False)
    return site


def other_reader(
    trace: Trace, value: Value, live: Liveness, obstacles: Mapping[Value, Decline]
) -> Decline:
    """Why scores or weights that a fused op would compute must still exist as a tensor."""
    reader = live.reader_of(value)
    if reader in live.replaced and obstacles:  # the kernel itself would read it
        return next(iter(obstacles.values()))
    is_weights = value.op is not None and value.op.name in SOFTMAXES
    # What matters is the first reader that the kernel could not have absorbed.
    while (result := _needed_result(reader, live)) is not None and _is_elementwise(reader, result):
        if result in obstacles:
            return obstacles[result]
        value, reader = result, live.reader_of(result)
    what = "weights" if is_weights else "scores"
    if reader.owner is not None and reader.owner.op == "output":
        for node, attribute in dynamo.stored_attributes(trace.module).items():
            if any(
                stored.storage is value.storage for stored in values_in(trace.results.get(node))
            ):
                return Decline(Reason.STORED, what, attribute)
        return Decline(Reason.ENDS_OUTSIDE, what)
    return Decline(Reason.OTHER_READER, reader.describe(), what)


def _needed_result(op: AtenOp, live: Liveness) -> Value | None:
    return next((value for value in op.outputs if value in live.needed_by), None)


def _is_elementwise(op: AtenOp, result: Value) -> bool:
    return op.name != OPAQUE and any(str(v.sizes) == str(result.sizes) for v in op.inputs)


def _is_weights(exp: AtenOp, survey: Survey) -> bool:
    """An exp makes weights if something normalises it, or if it takes scores to their values."""
    source, readers = survey.softmaxes[exp], (exp.outputs or exp.written)[0].storage.reads
    if source.statistics or any(op.name == "sum" for op in readers):
        return True
    uses = (candidate for candidate in survey.candidates if exp in candidate.weights)
    is_scores = _looks_like_scores(source, survey) and not any(
        map(is_a_linear_layer, source.products)
    )
    is_scores &= bool(exp.args[0].sizes)
    return is_scores and any(_weighs_values(exp, use) for use in uses)


def _traced(op: AtenOp, survey: Survey, decline: Decline | None) -> Unfused:
    source = survey.softmaxes[op]
    is_matrix = len(op.args[0].sizes) > 2
    if decline is None:
        if op in survey.lost and _looks_like_scores(source, survey):
            taker = survey.lost[op]
            if taker.describe() == "output":
                return Unfused(op, Decline(Reason.ENDS_OUTSIDE, "weights"), is_matrix)
            return Unfused(op, _through("weights", taker), is_matrix)
        return Unfused(op, Decline(Reason.NO_VALUES), is_attention=False)
    if decline.reason == Reason.POSITIONS:
        return Unfused(op, decline, is_attention=False)
    uses = [candidate for candidate in survey.candidates if op in candidate.weights]
    if source.products and all(map(is_a_linear_layer, source.products)):
        inputs = (survey.flow(matrix) for layer in source.products for matrix in matrices(layer))
        if any(_looks_like_scores(flow, survey) for flow in inputs):
            return Unfused(op, Decline(Reason.TALKING_HEADS), is_attention=True)
        is_attention = any(_weighs_values(op, use) for use in uses)
        return Unfused(
            op, Decline(Reason.PREDICTED if is_attention else Reason.ROUTER), is_attention
        )
    if decline.reason == Reason.OTHER_AXIS and all(_mixes(op, use) for use in uses):
        decline = Decline(Reason.MIXED_WEIGHTS)
    if source.products:
        return Unfused(op, decline, decline.reason != Reason.EMPTY)
    terms = (total.args[0] for total in source.statistics if total.name == "sum")
    if is_matrix and any(len(summed.sizes) > len(op.args[0].sizes) for summed in terms):
        return Unfused(op, Decline(Reason.ODD_TERMS), True)
    if source.untraced is not None and not survey.is_linear_attention(op):
        return Unfused(op, _through("scores", source.untraced), is_matrix)
    if source.maker is not None and not survey.is_linear_attention(op):
        return Unfused(op, Decline(Reason.MADE_BY, source.maker.describe()), is_matrix)
    if source.from_outside and not survey.is_linear_attention(op):
        return Unfused(op, Decline(Reason.STARTS_OUTSIDE), is_matrix)
    return Unfused(op, Decline(Reason.NO_SCORES), is_attention=False)


def _weighs_values(softmax: AtenOp, use: Candidate) -> bool:
    """Many rows of weights share their values, where each of a router's has experts of its own."""
    weights = matrices(use.product)[use.side]
    rows, inner = map(guess_of, weights.sizes[-2:][:: -1 if use.side else 1])
    keys = guess_of(softmax.args[0].sizes[softmax.named.get("dim", -1)])
    return rows > 1 and inner == keys and not is_a_linear_layer(use.product)


def _mixes(softmax: AtenOp, use: Candidate) -> bool:
    """Whether the product gives maps of the weights' own last two sizes."""
    before, after = (elements(value) for value in (softmax.args[0], use.product.outputs[0]))
    one_map = math.prod(map(guess_of, softmax.args[0].sizes[-2:]))
    inner = guess_of(matrices(use.product)[0].sizes[-1])
    return len(softmax.args[0].sizes) > 2 and before % (inner * one_map) == 0 == after % one_map


def _through(what: str, opaque: AtenOp) -> Decline:
    return Decline(opaque.why_opaque, f"the {what} pass", opaque.describe())


def _looks_like_scores(source: Flow, survey: Survey) -> bool:
    """A batched product, other than that of some attention's weights and values."""
    products = source.products.keys() - {candidate.product for candidate in survey.candidates}
    return any(product.name in ("bmm", "baddbmm") for product in products)


def _is_softmax_or_attention(name: str) -> bool:
    return name == "softmax" or any(call in name for call in _ATTENTION_CALLS)


def _untraced(op: AtenOp) -> Unfused:
    assert op.owner is not None
    example = op.owner.meta.get("example_value")
    decline = _through("scores", op)
    if not all(map(dispatch.is_plain_fake, dispatch.tensors_in(example))):
        decline = Decline(Reason.SUBCLASS)
    return Unfused(op, decline, op.describe() != "softmax" or getattr(example, "ndim", 0) > 2)
