"""Large scores that no site has taken: on a kernel if they are only reduced, or else in blocks."""

from collections.abc import Mapping
from dataclasses import replace

from attnfuse.passes.blocks.axes import result_of
from attnfuse.passes.blocks.regions import SOONER, Region, is_large, plan_stages
from attnfuse.passes.blocks.spellings import is_random
from attnfuse.passes.blocks.stage import BlockSettings
from attnfuse.passes.capture.trace import AtenOp
from attnfuse.passes.recognise.candidates import Candidate
from attnfuse.passes.recognise.rows import STATISTICS
from attnfuse.passes.recognise.rules.reductions import matrices
from attnfuse.passes.recognise.shared_stats import SharedStats
from attnfuse.passes.recognise.sites import Context, Fusion
from attnfuse.passes.recognise.statistics import is_a_pick, recognise_statistic
from attnfuse.passes.rewrite.liveness import Liveness, StandIn

_NARROW = 256  # features; a wider product is quicker in blocks, on the library's own kernel
_FEATURES_AT_A_PASS = 64  # beyond these, a second pass over the scores costs more than blocks do

Replacements = Mapping[AtenOp, StandIn]


def on_kernels(
    context: Context, region: Region, settings: BlockSettings, others: Replacements
) -> list[Fusion]:
    """A fusion for each of its reductions, or none. May raise Decline."""
    sizes, product = context.exposure.sizes, region.product
    (width,) = sizes.examples(matrices(product)[0].sizes[-1:])
    if width > _NARROW or not all(op.name in STATISTICS or is_a_pick(op) for op in region.ends):
        return []
    # Only on a CPU have the kernels been measured.
    if not is_large(
        sizes, product, settings, SOONER if result_of(product).device.type == "cpu" else 1
    ):
        return []
    weights = (v.op for v in region.scores if v.op in context.survey.softmaxes)
    candidate = Candidate(product, 0, (next(weights, None) or product,), makes_scores=True)
    observers = [op for op in region.ends if op in context.survey.statistics]
    context = replace(context, observers=observers, stats=SharedStats())
    _fusions(context, candidate, region, others)  # to learn what they ask of each other's passes
    fusions = _fusions(context, candidate, region, others)
    calls = sum(len(fusion.calls) for fusion in fusions)
    is_cheap = (
        calls <= 2 * len(fusions)
        if width <= _FEATURES_AT_A_PASS
        else calls <= _passes(context, region)
    )
    found = {fusion.root.op: fusion.results for fusion in fusions if fusion.root.op}
    return fusions if is_cheap and _ends(context, region, {**others, **found}) else []


def _fusions(
    context: Context, candidate: Candidate, region: Region, others: Replacements
) -> list[Fusion]:
    """A pick goes first, since only its own pass can give it."""
    fusions, replacements = list[Fusion](), dict(others)
    context.stats.launched = {}
    for op in sorted(region.ends, key=lambda op: (not is_a_pick(op), -op.time)):
        if op in Liveness(context.exposure.trace, replacements).ops:
            fusions.append(recognise_statistic(context, op, candidate))
            replacements[op] = fusions[-1].results
            context.stats.launched |= fusions[-1].launcher.stats
    return fusions


def _passes(context: Context, region: Region) -> int:
    """That blocks would take."""
    return len(plan_stages(context.exposure, region))


def in_blocks(
    context: Context, region: Region, settings: BlockSettings, others: Replacements, is_few: bool
) -> bool:
    """Fills in the region's stages, if it is worth it. May raise Decline."""
    if not (is_few or is_large(context.exposure.sizes, region.product, settings)):
        return False
    region.stages = plan_stages(context.exposure, region)
    if any(op.owner in context.exposure.trace.transforms for op in region.ops):
        return False  # inside `torch.func`, blocks would run whole
    for stage in region.stages:
        region.replacements |= stage.replacements(settings)
    return _ends(context, region, {**others, **region.replacements})


def _ends(context: Context, region: Region, replacements: Replacements) -> bool:
    """Whether nothing needs its scores any more, nor random numbers that it now draws otherwise."""
    live = Liveness(context.exposure.trace, replacements)
    noise = filter(is_random, region.ops)
    return live.needed_by.keys().isdisjoint(region.scores) and live.ops.isdisjoint(noise)
