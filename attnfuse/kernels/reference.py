"""The lowering to plain PyTorch: slow, short, and the definition of what the others compute."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from attnfuse.compat.autograd import autograd_inside_an_op
from attnfuse.compat.dispatch import assert_on_device, writing_to
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import TRUE, Expr, Operand, apply, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import (
    KEY_TILE,
    SOME_MASKED,
    SOME_VISIBLE,
    SUMMARY_ROWS,
    Layout,
    Program,
    Site,
    Summary,
    Update,
    flat_index,
)
from attnfuse.ir.recurrence import Mode, Results, Sequences, reference
from attnfuse.ir.reductions import KEY, LABEL, MAXIMUM, NOISE, OF_RESULT, SCORE, TOP, WEIGHED
from attnfuse.ir.transforms.checks import checks, index_error
from attnfuse.ir.traversal import find, substitute, walk
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import (
    AttentionKernel,
    GradientKernel,
    SummaryKernel,
    Tensors,
    UpdateKernel,
    with_row_sums,
)

_SCORES_AT_ONCE = 2**22
_MERGES: dict[Op, Callable[..., Tensor]] = {
    Op.ADD: torch.sum,
    Op.MIN: torch.amin,
    Op.MAX: torch.amax,
}


def attention(site: Site, geometry: Geometry) -> AttentionKernel:
    def run(tensors: Tensors, summary: Tensor | None, out: Tensor, stats: Tensor | None) -> None:
        _check(site, geometry, tensors)
        for at in _pieces(site, geometry, dict(zip(site.operands, tensors))):
            with torch.autocast(geometry.device.type, enabled=False):
                weights, found = _reduced(site, at)
                result = at.contract(site.key, weights, at(site.value))
            out[_places(site.out, at, result)] = result.to(out.dtype)
            if site.stats is not None and stats is not None:
                for stat, numbers in zip(stats, found):
                    stat[_places(site.stats, at, numbers)] = numbers

    return run


def gradients(site: Site, geometry: Geometry, wanted: tuple[Operand, ...]) -> GradientKernel:
    site = _without_masked_slopes(site) if site.ignores_masked else site

    def run(
        tensors: Tensors, summary: Tensor | None, d_out: Tensor, rows: Tensor, results: Tensors
    ) -> None:
        operands = dict(zip(site.operands, tensors))
        with autograd_inside_an_op(), torch.autocast(geometry.device.type, enabled=False):
            leaves = [operands[o].detach().float().requires_grad_() for o in wanted]
            fixed = {o: tensor.detach() for o, tensor in operands.items()}
            for at in _pieces(site, geometry, fixed | dict(zip(wanted, leaves))):
                pairs = [
                    pair for pair in _cotangents(site, at, d_out, rows) if pair[0].requires_grad
                ]
                if pairs:
                    sources, seeds = zip(*(torch.broadcast_tensors(*pair) for pair in pairs))
                    found = torch.autograd.grad(sources, leaves, seeds, materialize_grads=True)
                    for result, gradient in zip(results, found):
                        result += gradient

    return with_row_sums(site, wanted, run)


def _cotangents(
    site: Site, at: Evaluator, d_out: Tensor, rows: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """The scores, the weighted values and any sink, each with its gradient."""
    assert site.stats is not None
    reducer, slopes = site.reducer, site.reducer.slopes
    names = [*reducer.stored, *reducer.d_stored, OF_RESULT, NOISE]
    seeds = {name: _read(numbers, site.stats, at) for name, numbers in zip(names, rows)}
    if MAXIMUM in site.reductions:  # another lowering's top may equal none of the scores here
        own = zip(reducer.stored, _reduced(site, at)[1])
        seeds |= {name: x.detach() for name, x in own if name.value != "place"}
    row = dict(zip(slopes.row_names, at.formulas(slopes.row_values, seeds)))
    row[KEY] = at(site.key).float()
    d_weights = at.contract(site.feature, _read(d_out, site.out, at), at(site.value))
    scores, weighed = _scores(site, at), at(site.weight) * d_weights
    given = {SCORE: scores.detach(), WEIGHED: weighed.detach()}
    probabilities, d_scores = at.formulas(slopes.careful, row | given)
    found = [(scores, d_scores), (weighed, probabilities)]
    if site.sink is not None:
        given = {SCORE: at(site.sink).detach(), WEIGHED: scores.new_zeros(())}
        found.append((at(site.sink), at.formulas(slopes.careful, row | given)[1]))
    return found


def _without_masked_slopes(site: Site) -> Site:
    """Autograd would multiply a masked score's cotangent of zero by slopes that may be infinite."""
    is_masked = apply(Op.EQ, site.score, site.reducer.leader.absent)
    nodes = walk(site.score, stop=lambda node: node.op in (Op.DOT, Op.LOAD))
    leaves = [node for node in nodes if node.op in (Op.DOT, Op.LOAD) and node.kind == "float"]
    gated = {leaf: where(is_masked, apply(Op.DETACH, leaf), leaf) for leaf in leaves}
    return replace(site, score=substitute(site.score, gated))


def summary(program: Summary, geometry: Geometry) -> SummaryKernel:
    def run(tensors: Tensors, result: Tensor) -> None:
        _check(program, geometry, tensors)
        result.zero_()
        axes = (*program.batch, *program.rows, program.key)
        operands = dict(zip(program.operands, tensors))
        rows = math.prod(map(geometry.size, program.rows))
        block = apply(Op.FLOORDIV, flat_index(program.rows), -(-rows // SUMMARY_ROWS))
        index = (flat_index(program.batch), block, program.key // KEY_TILE)
        for window in _row_windows(program.rows, axes, geometry):
            at = Evaluator(axes, operands, geometry.ints, geometry.device, window)
            places = torch.broadcast_tensors(*map(at, index))
            for bit, condition in (
                (SOME_VISIBLE, program.visible),
                (SOME_MASKED, ~program.unmasked),
            ):
                holds = at(condition).expand(at.shape(axes))
                result[tuple(place[holds] for place in places)] |= bit

    return run


def update(program: Update, geometry: Geometry) -> UpdateKernel:
    def run(tensors: Tensors) -> None:
        _check(program, geometry, tensors)
        operands = dict(zip(program.operands, tensors))
        for store in program.stores:
            at = Evaluator(store.axes, operands, geometry.ints, geometry.device)
            target = operands[store.target.value]
            value = at.element(store.value) if store.value.op == Op.LOAD else at(store.value)
            value = value.to(target.dtype)
            if target.dtype.itemsize == 1:  # fp8 cannot be indexed
                target, value = target.view(torch.uint8), value.view(torch.uint8)
            parts = [t.expand(at.shape(store.axes)) for t in (value, *map(at, store.target.args))]
            if store.when is not TRUE:
                parts = [part[at(store.when).expand(part.shape)] for part in parts]
            with writing_to(target):
                target[tuple(parts[1:])] = parts[0]

    return run


def recurrence(inputs: Sequences, mode: Mode, results: Results) -> None:
    for result, found in zip(results, reference(inputs, mode)):
        result.copy_(found)


def source(program: Site | Summary | Update, geometry: Geometry) -> str:
    return "# The reference lowering interprets the program, and generates no code.\n"


def _check(program: Program, geometry: Geometry, tensors: Tensors) -> None:
    operands = dict(zip(program.operands, tensors))
    for check in checks(program):
        fails, ints = check.fails, geometry.ints
        at = Evaluator(find(Op.AXIS, fails, check.index), operands, ints, geometry.device)
        if geometry.device.type != "cpu":
            assert_on_device(~at(fails).any(), str(index_error(check.node, ints)))
        elif at(fails).any():
            culprits, chosen = torch.broadcast_tensors(at(check.index), at(fails))
            raise index_error(check.node, ints, int(culprits[chosen][0]))


def _row_windows(
    rows: tuple[Expr, ...], axes: tuple[Expr, ...], geometry: Geometry, count: int | None = None
) -> Iterator[dict[Expr, tuple[int, int]]]:
    """Cut the outermost row axis, so that memory stays linear."""
    if not rows:
        yield {}
        return
    others = math.prod(geometry.size(axis) for axis in axes if axis is not rows[0])
    step = max(1, _SCORES_AT_ONCE // max(others, 1))
    count = geometry.size(rows[0]) if count is None else count
    for start in range(0, count, step):
        yield {rows[0]: (start, min(step, count - start))}


class _SameBitsEvaluator(Evaluator):
    """The order of PyTorch's sums depends on the shapes. In float64 that does not show."""

    def contract(self, along: Expr, left: Tensor, right: Tensor) -> Tensor:
        return super().contract(along, left.double(), right.double()).float()


def _pieces(
    site: Site, geometry: Geometry, operands: Mapping[Operand, Tensor]
) -> Iterator[Evaluator]:
    scored = (*site.batch, *site.rows, site.key)
    axes = tuple(dict.fromkeys((*scored, site.feature, *(p.args[0] for p in site.products))))

    def evaluator(windows: dict[Expr, tuple[int, int]]) -> Evaluator:
        kind = _SameBitsEvaluator if site.same_bits else Evaluator
        return kind(axes, operands, geometry.ints, geometry.device, windows)

    def count(axis: Expr, expr: Expr | None, windows: dict[Expr, tuple[int, int]]) -> int:
        size = geometry.size(axis)
        return size if expr is None else min(max(int(evaluator(windows)(expr)), 0), size)

    counts = [c for c in (site.query_count, site.key_count) if c is not None]
    ragged = [axis for axis in site.batch if any(axis in c.axes for c in counts)]
    for entry in itertools.product(*(range(geometry.size(axis)) for axis in ragged)):
        windows = {axis: (position, 1) for axis, position in zip(ragged, entry)}
        windows[site.key] = (0, count(site.key, site.key_count, windows))
        queries = count(site.rows[0], site.query_count, windows) if site.rows else None
        if site.invariant and site.rows:  # PyTorch's rounding depends on the shapes
            cuts = [{site.rows[0]: (row, 1)} for row in range(queries or 0)]
        elif site.unsummarized and site.batch:  # each entry gathers all the keys for itself
            longest = max(site.batch, key=geometry.size)
            cuts = list(_row_windows((longest,), (*scored, site.feature), geometry))
        else:
            cuts = list(_row_windows(site.rows, scored, geometry, queries))
        yield from (evaluator(windows | cut) for cut in cuts)


def _scores(site: Site, at: Evaluator) -> Tensor:
    return at(site.score).expand(at.shape((*site.batch, *site.rows, site.key)))


def _reduced(site: Site, at: Evaluator) -> tuple[Tensor, list[Tensor]]:
    """The factor on each value, and each row's stats."""
    reducer, scores, dim = site.reducer, _scores(site, at), at.axes.index(site.key)
    # The sink is one more key. Without one, that key is absent, and still no row is empty.
    last = scores.new_tensor(reducer.leader.absent) if site.sink is None else at(site.sink)
    every = torch.cat([scores, last.expand(at.shape(site.batch + site.rows))], dim)
    top = every.amax(dim, keepdim=True)
    keys = torch.arange(every.shape[dim], device=at.device, dtype=torch.float32)
    given = {
        SCORE: every,
        KEY: keys.view([-1 if axis is site.key else 1 for axis in at.axes]),
        LABEL: at(site.label).float(),
        TOP: torch.where(top == -math.inf, 0.0, top),
    }
    terms = at.formulas([total.term for total in reducer.totals], given)
    totals = [_MERGES[t.merge](x, dim, keepdim=True) for t, x in zip(reducer.totals, terms)]
    finished = [reducer.leader.divisor, *reducer.stats.values()]
    divisor, *stats = at.formulas(finished, dict(zip(reducer.running, totals)) | {TOP: top})
    probabilities = terms[0].narrow(dim, 0, scores.shape[dim]) / divisor
    if site.empty_is_zero:
        probabilities = torch.where(divisor == 0, 0.0, probabilities)
    cleared = probabilities.isnan() & ~at(site.keeps_nan)
    weights = torch.where(cleared, 0.0, probabilities * at(site.weight))
    return weights, [stat.expand_as(top) for stat in stats]


def _places(layout: Layout, at: Evaluator, values: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.broadcast_tensors(values, *map(at, layout.index))[1:])


def _read(tensor: Tensor, layout: Layout, at: Evaluator) -> Tensor:
    found = tensor[tuple(map(at, layout.index))]
    return (found if layout.index else found.view(at.shape([]))).float()
