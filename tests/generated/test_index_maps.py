"""Composed index maps, against really applying the views."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from attnfuse.ir.evaluate import Evaluator
from attnfuse.passes.capture.record import Recorder
from attnfuse.passes.capture.trace import Trace
from attnfuse.passes.indexing import views
from attnfuse.passes.indexing.indices import Grid, Space, Split
from attnfuse.passes.indexing.sizes import Sizes
from tests.generated.budget import examples


def draw_move(draw, shape):
    dim = draw(st.integers(0, len(shape) - 1))
    size, order = shape[dim], draw(st.permutations(range(len(shape))))
    start, step = draw(st.integers(-size, size - 1)), draw(st.integers(1, 3))
    part = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    moves = [
        lambda x: x.permute(order),
        lambda x: x.unflatten(dim, (part, -1)),
        lambda x: x.flatten(dim),
        lambda x: x.reshape([shape[d] for d in order]),
        lambda x: x[(slice(None),) * dim + (slice(start, None, step),)],
        lambda x: x.select(dim, start).unsqueeze(0),
        lambda x: x.split(step, dim)[-1],
        lambda x: x.repeat_interleave(2, dim),
        lambda x: x.repeat([1 + (d == dim) for d in range(len(shape))]),
        lambda x: x.flip(dim),
        lambda x: x.roll(start, dim),
        lambda x: x.unfold(dim, part, step),
    ]
    return draw(st.sampled_from(moves))


def mapped(value, source):
    """Where each element of `value` lies in `source`, and the axes that these indices run over."""
    sizes = Sizes(FakeTensorMode())
    grid = Grid(sizes.shape(value))
    while True:
        space, view = Space(sizes), value
        point = grid.lay_out(space)
        try:
            while view is not source:
                point, view = views.to_source(space, view, point), view.op.args[0]
        except Split as request:
            grid.split(request)
            continue
        return [space.expr(index) for index in point], [a for axes in grid.axes for a in axes]


@examples(300, 5000)
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4))
def test_a_chain_of_views_reads_the_same_elements(data, shape):
    source = expected = torch.arange(torch.Size(shape).numel()).view(shape)
    moves = []
    for _ in range(data.draw(st.integers(1, 5))):
        moves.append(draw_move(data.draw, expected.shape))
        expected = moves[-1](expected)
    with FakeTensorMode() as mode:
        first = last = mode.from_tensor(source)
        with Recorder(Trace(None, mode), None, grad_enabled=False) as recorder:
            for move in moves:
                last = move(last)
    index, axes = mapped(recorder.value(last), recorder.value(first))
    at = Evaluator(axes, {}, [], source.device)
    found = source[tuple(at(entry).expand(at.shape(axes)) for entry in index)]
    assert torch.equal(found.reshape(expected.shape), expected)
