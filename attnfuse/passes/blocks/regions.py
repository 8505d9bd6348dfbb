"""Which large products are worth taking in blocks, and the passes that each one needs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from attnfuse.passes.blocks.axes import Kind, cross, has_rule, result_of
from attnfuse.passes.blocks.scores import Pair, from_products, places_in, readers_in, spread
from attnfuse.passes.blocks.spellings import is_random
from attnfuse.passes.blocks.stage import BlockPass, BlockSettings
from attnfuse.passes.capture import flex
from attnfuse.passes.capture.trace import PRODUCTS, AtenOp, Trace, Value
from attnfuse.passes.indexing.sizes import Size, Sizes, tidy
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.candidates import Survey, elements, is_a_linear_layer
from attnfuse.passes.recognise.rules.reductions import matrices
from attnfuse.passes.recognise.saved import Exposure

SOONER = 16  # a kernel pays from this share of the size at which blocks do
_VOCABULARY = 4096  # columns from which on a linear layer is taken for a loss's, sight unseen
_TAIL = 12  # operators between a loss's last large tensor and its sum


@dataclass(eq=False)
class Region:
    """A large product, with everything of its size that is computed from it or for it."""

    product: AtenOp
    pairs: dict[Value, Pair]
    scores: list[Value]  # those of the pairs that come from a product
    ends: list[AtenOp]  # they read scores, and give something small
    replacements: dict[AtenOp, tuple[Value, ...]] = field(default_factory=dict)
    stages: list[BlockPass] = field(default_factory=list)

    @property
    def ops(self) -> set[AtenOp]:
        return {op for stage in self.stages for op in stage.ops}


def may_be_large(sizes: Sizes, product: AtenOp, settings: BlockSettings) -> bool:
    """Whether its result could reach the size for blocks, and is far larger than its rows."""
    if product.name not in PRODUCTS or product.written or _has_its_own_kernel(product):
        return False
    *_, rows, columns = sizes.shape(result_of(product))
    (inner,) = sizes.examples(matrices(product)[0].sizes[-1:])
    is_wide = rows != 1 and (not isinstance(columns, int) or columns >= 2 * inner)
    return is_wide and not sizes.never_negative(
        settings.large(result_of(product).device) // SOONER - 1 - _bytes(sizes, product)
    )


def is_large(sizes: Sizes, product: AtenOp, settings: BlockSettings, share: int = 1) -> bool:
    """Where sizes vary, a guard decides. If there may be none, what could be large counts as so."""
    excess = _bytes(sizes, product) - settings.large(result_of(product).device) // share
    if sizes.may_guard and sizes.example(excess) is not None:
        return not sizes.is_negative(excess)
    columns = sizes.shape(result_of(product))[-1]
    return (
        not isinstance(columns, int) or columns >= _VOCABULARY or sizes.examples([excess])[0] >= 0
    )


def _bytes(sizes: Sizes, product: AtenOp) -> Size:
    result = result_of(product)
    return tidy(math.prod(sizes.shape(result)) * max(result.dtype.itemsize, 4))


def _has_its_own_kernel(product: AtenOp) -> bool:
    name = product.describe()
    is_call = "attention" in name or "encoder_layer" in name
    return is_call and not flex.is_beyond_inductor(product.owner)


def regions(
    trace: Trace, sizes: Sizes, survey: Survey, running: set[AtenOp], settings: BlockSettings
) -> Iterator[Region]:
    """`running` are the ops that no other rewrite has removed."""
    products = [op for op in trace.ops if op in running and may_be_large(sizes, op, settings)]
    products = [op for op in products if all(op is not c.product for c in survey.candidates)]
    readers, seen = readers_in(trace.ops if products else ()), set[Value]()
    for product in products:
        if seen.isdisjoint([result_of(product), *product.inputs]):
            pairs = spread(sizes, {result_of(product): places_in(sizes, product)}, readers)
            seen.update(pairs)
            touching = {op for value in pairs for op in (value.op, *readers[value]) if op}
            ops = sorted(touching & running, key=lambda op: op.time)
            storages = from_products(ops, pairs)
            scores = [value for value in pairs if value.storage in storages]
            edited = {v.storage for v in pairs if _is_partly_written(v)} - storages
            pairs = {value: pair for value, pair in pairs.items() if value.storage not in edited}
            ends = [
                op
                for op in ops
                if not set(scores).isdisjoint(op.inputs)
                and (not has_rule(op) or result_of(op) not in pairs)
            ]
            region = Region(product, pairs, scores, ends)
            if ends and not _is_a_perceptron(sizes, survey, region, ops):
                yield region


def _is_partly_written(value: Value) -> bool:
    """A mask that is edited so, as by `mask[:, :4] = True`, is built once and not in each block."""
    written = (v for op in value.storage.writes for v in op.written if v.storage is value.storage)
    return any(elements(part) != elements(value.root) for part in written)


def _is_a_perceptron(sizes: Sizes, survey: Survey, region: Region, ops: list[AtenOp]) -> bool:
    """Its hidden layer meets nothing along its width but the next layer."""
    products = [op for op in region.ends if op.name in PRODUCTS]
    if is_a_linear_layer(region.product) and any(map(is_a_linear_layer, products)):
        return True
    if any(
        c.product in products and survey.unnormalised.get(c.weights[0], True)
        for c in survey.candidates
    ):
        return False
    crossings = (
        cross(sizes, op, n, region.pairs[value][1])
        for op in ops
        if has_rule(op) and op.name not in PRODUCTS and not op.is_view
        for n, value in enumerate(op.inputs)
        if value in region.pairs
    )
    (width,) = sizes.examples(result_of(region.product).sizes[-1:])
    is_pooled = is_a_linear_layer(region.product) and width < _VOCABULARY  # over its tokens
    is_hidden = len(products) == len(region.ends) or (is_pooled and not products)
    return is_hidden and all(c and c.kind == Kind.APART for c in crossings)


def plan_stages(exposure: Exposure, region: Region) -> list[BlockPass]:
    """Ends share a pass while they can. Raises Decline."""
    stages: list[BlockPass] = []
    views = [result_of(end).storage for end in region.ends if end.is_view]
    if any(storage.escapes and views.count(storage) > 1 for storage in views):
        raise Decline(Reason.ENDS_OUTSIDE, "scores")  # the caller may count on their sharing memory
    for end in region.ends:
        if not has_rule(end) or end.written:
            raise Decline(Reason.NO_RULE, end.describe())
        if end.is_view and result_of(end).storage.writes_between(end.time, len(exposure.trace.ops)):
            raise Decline(Reason.MAYBE_WRITTEN, end.describe())
        joined = _joined(exposure, region.pairs, stages[-1], [end]) if stages else None
        stages = (
            [*stages[:-1], joined]
            if joined
            else [*stages, BlockPass(exposure, region.pairs, [end])]
        )
    return [_with_its_sum(exposure, region.pairs, stage) for stage in stages]


def _joined(
    exposure: Exposure, pairs: Mapping[Value, Pair], stage: BlockPass, ends: list[AtenOp]
) -> BlockPass | None:
    try:
        return BlockPass(exposure, pairs, [*stage.ends, *ends])
    except Decline:
        return None


def _with_its_sum(exposure: Exposure, pairs: Mapping[Value, Pair], stage: BlockPass) -> BlockPass:
    """If all that it gives is one number, its gradients can be found in the same pass."""
    latest = stage.given
    for _ in range(_TAIL if stage.learns else 0):
        users = [user for value in latest for user in value.users if has_rule(user)]
        for user in users:
            is_total = user.name in ("sum", "mean") and not result_of(user).sizes
            if is_total and user.time > stage.ends[-1].time and not is_random(user):
                joined = _joined(exposure, pairs, stage, [user])
                return joined if joined and len(joined.given) == 1 else stage
        latest = [value for user in users for value in user.outputs]
    return stage


def takes_few_rows(region: Region) -> bool:
    """Whether every end is a slice, such as the weights of the class token."""
    is_noisy = any(value.op and is_random(value.op) for value in region.pairs)
    is_noisy |= any(is_random(op) for value in region.pairs for op in value.storage.writes)
    return not is_noisy and all(op.name in ("select", "slice") for op in region.ends)
