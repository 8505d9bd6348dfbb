"""What no kernel can express runs in blocks of queries, and equals eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import attnfuse
from attnfuse.errors import ProgramError
from tests.compare import agree, assert_same, assert_same_gradients, tensors
from tests.passes.blocks import programs
from tests.passes.blocks.programs import PROGRAMS, SMALL, inputs_for, scores
from tests.probes import fused, graphs_compiled, largest_allocation, ops_run

each_program = pytest.mark.parametrize("function", PROGRAMS, ids=lambda f: f.__name__)


def compiled(function, backend="attnfuse_eager", **settings):
    options = SMALL | {"strict": True}
    return torch.compile(function, backend=backend, fullgraph=True, options=options, **settings)


def learnt(args):
    return [x.requires_grad_() for x in args if x.is_floating_point()]


def loss_of(results):
    return sum(x.float().sin().sum() for x in tensors(results) if x.requires_grad)


def check(run, function, args):
    """Returns the number of passes over the blocks in forward."""
    leaves = learnt(args)
    found, expected = run(*args), function(*args)
    assert_same(found, expected)
    assert [x.requires_grad for x in tensors(found)] == [x.requires_grad for x in tensors(expected)]
    both = (
        torch.autograd.grad(loss_of(x), leaves, materialize_grads=True) for x in (found, expected)
    )
    assert_same_gradients(*both)
    with ops_run() as names:
        run(*args)
    return names["attnfuse::blocks"]


@each_program
def test_it_is_reported_and_equals_eager(function):
    args = inputs_for(function)
    report = attnfuse.explain(function, **SMALL)(*args)
    assert not report.errors
    assert_same(report.output, function(*args))
    assert [(entry.passes, entry.skips_keys) for entry in report.blocks] == [PROGRAMS[function]]
    assert not report.sites and not any(site.is_attention for site in report.left_alone)


@each_program
def test_it_trains(function):
    assert check(compiled(function), function, inputs_for(function))


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(
            f,
            marks=() if f in (programs.talking_heads, programs.shifted_loss) else pytest.mark.slow,
        )
        for f in PROGRAMS
    ],
    ids=lambda f: f.__name__,
)
def test_one_graph_serves_every_length(function):
    run = compiled(function, dynamic=True)
    for length in (96, 131):
        assert check(run, function, inputs_for(function, length))
    assert graphs_compiled() == 1


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(f, marks=() if f is programs.shifted_loss else pytest.mark.slow)
        for f in PROGRAMS
    ],
    ids=lambda f: f.__name__,
)
def test_inductor_compiles_a_block(function):
    assert check(compiled(function, "attnfuse"), function, inputs_for(function, 100))


def test_memory_is_linear_in_training():
    args = inputs_for(programs.top_k, 512)
    run, leaves = compiled(programs.top_k), learnt(args)
    step = lambda: torch.autograd.grad(run(*args).sum(), leaves)  # noqa: E731
    step()
    assert largest_allocation(step) < 512 * 512


def test_small_scores_are_left_alone_until_they_grow():
    run = torch.compile(programs.top_k, backend="attnfuse_eager", dynamic=True, options=SMALL)
    passes = [check(run, programs.top_k, inputs_for(programs.top_k, n)) for n in (20, 96)]
    assert passes == [0, 1]


def test_a_stated_range_of_lengths_is_not_narrowed():
    args = inputs_for(programs.top_k, 20)
    for x in args:
        torch._dynamo.mark_dynamic(x, 2, min=16, max=4096)
    assert check(compiled(programs.top_k), programs.top_k, args)


@pytest.mark.parametrize("is_normalised", [False, True])
def test_a_perceptron_is_left_as_it_is(is_normalised):
    norm = nn.RMSNorm(256) if is_normalised else nn.Identity()
    model = nn.Sequential(nn.Linear(16, 256), nn.GELU(), norm, nn.Linear(256, 16))
    assert not attnfuse.explain(model, **SMALL)(torch.randn(96, 16)).blocks


@pytest.mark.parametrize(
    "weigh", [lambda s: s.cumsum(-2).softmax(-1), lambda s: (s + s.mT).sin().softmax(-1)]
)
def test_what_mixes_the_rows_and_the_keys_is_left_alone(weigh):
    def function(q, k, v):
        return weigh(scores(q, k)) @ v

    args = inputs_for(function)
    report = attnfuse.explain(function, **SMALL)(*args)
    assert_same(report.output, function(*args))
    assert not report.blocks and not report.errors and report.left_alone


@pytest.mark.parametrize(
    "part", [(..., slice(40), slice(None)), (..., 0), (..., slice(4))], ids=str
)
def test_a_write_to_some_scores_reaches_only_those(part):
    def function(q, k, v):
        s = scores(q, k)
        s[part] *= 2
        return s.cumsum(-1).softmax(-1) @ v

    check(
        torch.compile(function, backend="attnfuse_eager", options=SMALL),
        function,
        inputs_for(function),
    )


@pytest.mark.parametrize("pool", [lambda h: h.mean(1), lambda h: h.amax(1), lambda h: h[:, 0]])
def test_a_classifier_that_pools_its_tokens_is_left_as_it_is(pool):
    first, second = nn.Linear(16, 256), nn.Linear(256, 4)
    report = attnfuse.explain(lambda x: second(pool(first(x).relu())), **SMALL)(
        torch.randn(2, 96, 16)
    )
    assert not report.blocks and not report.sites


def test_returned_views_still_share_their_memory():
    def function(x, w):
        logits = F.linear(x, w).sin().cumsum(-1)
        return logits[:, -1], logits[:, -2:]

    last, both = torch.compile(function, backend="attnfuse_eager", options=SMALL)(
        *inputs_for(function)
    )
    assert last.zero_() is last and not both[:, 1].any()


def test_a_loss_over_no_labels_has_gradients_of_zero():
    x, w, labels = inputs_for(programs.shifted_loss)
    leaves, loss = learnt([x, w]), compiled(programs.shifted_loss)(x, w, labels * 0 - 100)
    assert not any(each.any() for each in torch.autograd.grad(loss.nan_to_num(), leaves))


def test_scores_from_outside_a_transform_stay_whole():
    def function(q, k, v):
        s = scores(q, k)
        return torch.vmap(lambda t: (s * t).cumsum(-1).softmax(-1) @ v)(torch.tensor([0.1, 0.2]))

    run = torch.compile(function, backend="attnfuse_eager", options=SMALL)
    assert check(run, function, inputs_for(function)) == 0


def test_a_detached_teacher_gets_no_gradient():
    args = inputs_for(programs.distillation)
    learnt(args)
    compiled(programs.distillation)(*args).backward()
    assert [x.grad is None for x in args] == [False, False, True]


def test_a_batch_of_gradients():
    args = inputs_for(programs.top_k)
    leaves, seeds = learnt(args), torch.randn(2, *args[0].shape)
    results = compiled(programs.top_k)(*args), programs.top_k(*args)
    both = (torch.autograd.grad(x, leaves, seeds, is_grads_batched=True) for x in results)
    assert_same_gradients(*both)


@pytest.mark.parametrize("rows", [0, slice(-3, None), slice(-1, None)], ids=str)
def test_a_few_rows_of_weights_do_not_cost_the_kernel(rows):
    def function(q, k, v):
        weights = scores(q, k).softmax(-1)
        return weights @ v, weights[:, :, rows].clone()

    run, args = compiled(function), inputs_for(function)
    assert check(run, function, args) == 1
    with ops_run() as names:
        run(*args)
    assert fused(names) == 1


def test_dropout_repeats_in_backward():
    def function(q, k, v):
        return F.dropout(scores(q, k).sin().softmax(-1), 0.25) @ v

    q, k, v = inputs_for(function)
    run, ones = compiled(function), torch.ones_like(v, requires_grad=True)
    out = run(q, k, ones)
    assert abs(out.mean() - 1) < 0.02 and out.std() > 0.02 and not torch.equal(out, run(q, k, ones))
    (gradient,) = torch.autograd.grad(out, ones, v)
    torch.testing.assert_close(gradient.sum(2), (out * v).sum(2), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("function", [programs.talking_heads, programs.shifted_loss])
def test_gradients_of_gradients(function):
    args = inputs_for(function)
    leaves = learnt(args)

    def second(run):
        first = torch.autograd.grad(loss_of(run(*args)), leaves, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)

    assert_same_gradients(second(compiled(function)), second(function))


def test_shared_gradients_are_summed_in_float32():
    function = programs.shifted_loss
    x, w, labels = inputs_for(function, 512, torch.bfloat16)

    def gradient(run, dtype):
        weight = w.to(dtype).detach().requires_grad_()
        return torch.autograd.grad(run(x.to(dtype), weight, labels), weight)[0].double()

    exact = gradient(function, torch.float64)
    ours, eager = ((gradient(f, w.dtype) - exact).norm() for f in (compiled(function), function))
    assert ours < 1.5 * eager


def test_an_input_may_be_overwritten_before_backward():
    def function(q, k, v, bias):
        return (scores(q, k).sin() + bias.detach()).softmax(-1) @ v

    args = inputs_for(function)
    leaves = learnt(args[:3])
    results = compiled(function)(*args), function(*args)
    args[3].zero_()
    assert_same_gradients(*(torch.autograd.grad(loss_of(x), leaves) for x in results))


def test_it_follows_autocast():
    function = torch.autocast("cpu")(programs.talking_heads)
    agree(
        lambda *args: function(*args), *inputs_for(programs.talking_heads), options=SMALL, grad=True
    )


def test_an_exported_program_takes_any_length(tmp_path):
    class Model(nn.Module):
        def forward(self, q, k, v):
            return programs.stick_breaking(q, k, v)

    args, length = inputs_for(programs.stick_breaking), {2: torch.export.Dim("length", min=2)}
    program = attnfuse.export(Model(), tuple(args), dynamic_shapes=[length] * 3)
    torch.export.save(program, tmp_path / "model.pt2")
    run = torch.export.load(tmp_path / "model.pt2").module()
    assert check(run, Model(), inputs_for(programs.stick_breaking, 150)) == 1
    with pytest.warns(RuntimeWarning, match="one block"):
        assert_same_gradients(
            *(torch.func.jvp(f, tuple(args), tuple(args)) for f in (run, Model()))
        )


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "[2]",
        "[1, [[0, None]], [['__class__.mro', [], {}, 1]], [], 1, 1, [], []]",
    ],
)
def test_text_that_is_no_program_is_refused(text):
    with pytest.raises(ProgramError):
        torch.ops.attnfuse.blocks(text, [torch.ones(3)], [], False)
