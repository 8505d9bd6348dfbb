"""From what the passes did to the report's records."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

from torch import fx

from attnfuse.compat import dispatch, dynamo
from attnfuse.ir.integers import value_of
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site, Summary
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.ir.traversal import find
from attnfuse.kernels.geometry import Geometry
from attnfuse.passes.blocks.regions import Region
from attnfuse.passes.capture.trace import PRODUCTS, AtenOp
from attnfuse.passes.indexing.sizes import Sizes
from attnfuse.passes.reasons import Reason
from attnfuse.passes.recognise.candidates import FEWEST_KEYS, Candidate, elements
from attnfuse.passes.recognise.operands import Call
from attnfuse.passes.recognise.sites import Fusion
from attnfuse.passes.rewrite.graph import Outcome, Rewrite
from attnfuse.report import code, words
from attnfuse.report.formula import Formula
from attnfuse.report.records import (
    CacheWrite,
    FusedSite,
    Graph,
    GraphBreak,
    InBlocks,
    LeftAlone,
    Location,
)
from attnfuse.runtime import launch, lowerings

_EXTENSIONS = {"cpu": "cpp", "triton": "py"}


def graph(
    outcome: Outcome, module: fx.GraphModule, earlier_break: GraphBreak | None = None
) -> Graph:
    rewrites, sources = outcome.rewrites, dict[str, str]()
    sites = [_site(done, fusion, sources) for done, fusion in fusions(outcome)]
    writes = []
    for done in rewrites:
        for write in done.plan.writes:
            where, op = code.location(write.originals[0].owner), "kv_update"
            if write.call is None:
                op = "native"
            else:
                _kernel(write.call, _sizes(done), sources)
            why = words.declined(write.decline)[0] if write.decline else ""
            writes.append(CacheWrite(where, op, len(write.originals), why))
    blocks = [_in_blocks(done, region) for done in rewrites for region in done.plan.regions]
    before = code.listing([done.before for done in rewrites] or [module.graph])
    after = code.listing([done.after for done in rewrites] or [module.graph])
    ended = _graph_break(module)
    left = left_alone(outcome, {Reason.STARTS_OUTSIDE: earlier_break, Reason.ENDS_OUTSIDE: ended})
    return Graph(sites, left, writes, ended, outcome.failure, before, after, sources, blocks)


def fusions(outcome: Outcome) -> list[tuple[Rewrite, Fusion]]:
    """One for each of the report's sites: its result, or else its first statistic."""
    found: dict[Candidate, tuple[Rewrite, Fusion]] = {}
    for done in outcome.rewrites:
        for fusion in (*done.plan.fusions, *done.plan.kept):
            if fusion.launcher.reader.product or fusion.candidate not in found:
                found[fusion.candidate] = done, fusion
    return list(found.values())


def left_alone(outcome: Outcome, breaks: Mapping[Reason, GraphBreak | None]) -> list[LeftAlone]:
    """`breaks` holds the graph break, if it is known, that lies behind a reason."""
    found = []
    for site in (site for done in outcome.rewrites for site in done.plan.left_alone):
        reason, advice = words.declined(site.decline)
        if cause := breaks.get(site.decline.reason):
            reason += f": a graph break at {cause.location} splits it ({cause.reason})"
        found.append(
            LeftAlone(code.location(site.softmax.owner), reason, advice, site.is_attention)
        )
    return found


def _graph_break(module: fx.GraphModule) -> GraphBreak | None:
    found = dynamo.graph_break(module)
    if found is None:
        return None
    reason, frames = found
    frames = [frame for frame in frames if code.is_users(frame.filename)] or frames
    where = [Location(f.filename, f.lineno or 0, f.line or "") for f in frames] or [Location()]
    return GraphBreak(where[-1], reason.strip().partition("\n")[0])


def _sizes(done: Rewrite) -> Sizes:
    return Sizes(done.plan.trace.fake_mode)


def _site(done: Rewrite, fusion: Fusion, sources: dict[str, str]) -> FusedSite:
    sizes = _sizes(done)
    assert fusion.root.op is not None
    is_kept = not fusion.results
    replaced = replaced_ops(done, fusion)
    made = [
        v
        for op in replaced
        for v in op.outputs
        if v.parent is None and v.op not in done.emitted_for
    ]
    owners = dict.fromkeys(
        op.owner for op in replaced or [fusion.candidate.product] if op.owner is not None
    )
    family = [other for other in done.plan.fusions if other.candidate is fusion.candidate] or [
        fusion
    ]
    (group,), scores = (
        sizes.examples([(fusion.launcher.sources or [fusion.launcher])[0].group]),
        _scores(fusion),
    )
    has_heads = len(scores) > 3 and sizes.examples(scores[1:-2]) != (group,)
    members = sorted(family, key=lambda f: f is not fusion)
    launchers = list(dict.fromkeys(x for f in members for x in (*f.launcher.sources, f.launcher)))
    weights: set[str] = set()
    if not launchers[0].calls and fusion.launcher.states:
        return FusedSite(
            location=code.location(fusion.candidate.weights[0].owner),
            **words.of_a_state(fusion.launcher.states[0]),
            kernel=_kernel_of_a_state(fusion),
            saved_bytes=sum(math.prod(sizes.examples(v.sizes)) * v.dtype.itemsize for v in made),
            before=code.statements(list(owners)),
            after=code.statements(done.emitted_for[fusion.root.op]),
        )
    formulas = [
        Formula(x, *each, has_heads, group, weights) for x in launchers for each in x.passes
    ]
    calls = [call for launcher in launchers for call in launcher.calls]
    taken = (
        [_kernel(call, sizes, sources) for call in calls] if fusion.choice.is_ours else ["pytorch"]
    )
    return FusedSite(
        location=code.location(fusion.candidate.weights[0].owner),
        formula="\n".join(map(str, formulas)),
        heads=words.heads(group),
        mask=words.mask(launchers[0].passes[0][1], formulas[0].shown),
        cache=words.cache(calls[0]),
        kernel=taken[0],
        saved_bytes=sum(math.prod(sizes.examples(v.sizes)) * v.dtype.itemsize for v in made),
        before=code.statements(list(owners)),
        after=code.statements(list(owners) if is_kept else done.emitted_for[fusion.root.op]),
        why=fusion.choice.why + words.of_quadratic_time(fusion.launcher.why_no_state),
        table_bytes=_table_bytes(sizes, calls) if fusion.choice.is_ours else 0,
    )


def _kernel_of_a_state(fusion: Fusion) -> str:
    device = fusion.root.device
    if fusion.launcher.states[0].mode is None:
        return "products"
    is_built = lowerings.why_no_kernels(device) is None
    return lowerings.choose(device, lowerings.forced()) if is_built else "reference"


def _table_bytes(sizes: Sizes, calls: list[Call]) -> int:
    """Of the operands that the graph makes, and that have an element for each query and key."""
    tables = set()
    for call in calls:
        site, ints = call.program, sizes.examples(call.ints)
        lengths = {axis: value_of(axis.size, ints) for axis in (*site.rows, site.key)}
        for node in find(Op.LOAD, site.score, site.weight):
            root = call.values[site.operands.index(node.value)].root
            rows = max((lengths[axis] for axis in site.rows if axis in node.axes), default=1)
            is_made = root.op is not None and root.op.name != "attnfuse::snapshot"
            is_square = site.key in node.axes and rows >= FEWEST_KEYS
            if is_made and is_square and elements(root) >= rows * lengths[site.key]:
                tables.add(root)
    return sum(elements(table) * table.dtype.itemsize for table in tables)


def _in_blocks(done: Rewrite, region: Region) -> InBlocks:
    sizes, ops = _sizes(done), sorted(region.ops, key=lambda op: op.time)
    declines = [done.plan.reasons[op] for op in ops if op in done.plan.reasons]
    made = (value for value in region.scores if value.parent is None)
    return InBlocks(
        code.location(region.product.owner),
        words.declined(declines[0])[0] if declines else "no kernel can express it",
        list(dict.fromkeys(op.describe() for op in ops if not op.is_view)),
        len(region.stages),
        any(stage.skips_keys for stage in region.stages),
        sum(math.prod(sizes.examples(value.sizes)) * value.dtype.itemsize for value in made),
        any(op.name in PRODUCTS for op in region.ends),
    )


def _scores(fusion: Fusion) -> tuple[Any, ...]:
    """The sizes of the score matrix, as the user's code has it."""
    op = fusion.candidate.weights[0]
    return (op.outputs or op.written)[0].sizes


def replaced_ops(done: Rewrite, fusion: Fusion) -> list[AtenOp]:
    """The ops that led to the site's result and statistics, and no longer run."""
    if done.live is None:
        return []
    pending = [
        f.root.op for f in done.plan.fusions if f.candidate is fusion.candidate and f.root.op
    ]
    found = set(pending)
    while pending:
        for value in pending.pop().inputs:
            for op in (value.op, *value.storage.writes):
                if op is not None and op not in done.live.ops and op not in found:
                    found.add(op)
                    pending.append(op)
    return sorted(found, key=lambda op: op.time)


def _kernel(call: Call, sizes: Sizes, sources: dict[str, str]) -> str:
    """The lowering that the call really gets. Its code goes into `sources`."""
    program, geometry = call.program, Geometry(*call.example(sizes))
    summary: Summary | None = visibility(program).summary if isinstance(program, Site) else None
    with dispatch.real_tensors():
        prepared = launch.prepare(program, geometry, lowerings.forced())
        name = prepared.lowering
        for part in filter(None, (prepared.program, summary)) if name in _EXTENSIONS else ():
            source = lowerings.lowering(name).source(part, geometry)  # type: ignore[arg-type]
            digest = hashlib.sha256(source.encode()).hexdigest()[:8]
            sources[f"{type(part).__name__.lower()}_{digest}.{_EXTENSIONS[name]}"] = source
    return name
