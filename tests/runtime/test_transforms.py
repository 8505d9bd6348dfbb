"""Tangents, `vmap` and second derivatives of the ops, and of attention in compiled code."""

import math

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import attnfuse
from attnfuse import serving
from attnfuse.runtime import ops
from tests.compare import assert_same, assert_same_gradients, tensors
from tests.kernels import programs
from tests.kernels.programs import Shape
from tests.passes.blocks.programs import SMALL, future, inputs_for, scores
from tests.passes.recognise import beyond, spellings
from tests.probes import fused, ops_run
from tests.serving.oracle import dense


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")


def jvp(function, *args):
    return func.jvp(function, args, tuple(x.flip(-1).sin() for x in args))


def with_duals(function, *args):
    with forward_ad.dual_level():
        result = function(forward_ad.make_dual(args[0], args[0].flip(-1)), *args[1:])
        return tuple(forward_ad.unpack_dual(result))


def vmap(function, first, *others):
    return func.vmap(function, (-1, *[None] * len(others)))(
        torch.stack([first, first.cos()], -1), *others
    )


def loss(function):
    return lambda *args: sum(x.sin().sum() for x in tensors(function(*args)))


def grad(function, *args):
    return func.grad(loss(function), tuple(range(len(args))))(*args)


def gradient_of_each_sample(function, *args):
    return vmap(lambda *x: grad(function, *x), *args)


def tangent_of_the_gradient(function, *args):
    return jvp(lambda *x: grad(function, *x), *args)[1]


def second_tangent(function, *args):
    return jvp(lambda *x: jvp(function, *x)[1], *args)[1]


def second_tangent_of_the_gradient(function, *args):
    return second_tangent(lambda x: grad(lambda x: function(x, *args[1:]), x), args[0])


def double_backward(function, *args):
    leaves = [x.detach().requires_grad_() for x in args]
    first = torch.autograd.grad(loss(function)(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)


def third_derivative(function, *args):
    leaves = [x.detach().requires_grad_() for x in args]
    found = loss(function)(*leaves)
    for _ in range(3):
        gradients = torch.autograd.grad(found, leaves, create_graph=True)
        found = sum(x.sum() for x in gradients)
    return gradients


def batch_of_gradients(function, *args):
    leaves = [x.detach().requires_grad_() for x in args]
    result = function(*leaves)
    seeds = torch.stack([result, result.cos()]).detach()
    return torch.autograd.grad(result, leaves, seeds, is_grads_batched=True)


def linearized(function, *args):
    return func.linearize(function, *args)[1](*(x.flip(-1) for x in args))


TRANSFORMS = [
    jvp,
    with_duals,
    vmap,
    grad,
    gradient_of_each_sample,
    tangent_of_the_gradient,
    second_tangent,
    double_backward,
]
each_transform = pytest.mark.parametrize("transform", TRANSFORMS, ids=lambda f: f.__name__)


def check_op(transform, case, device):
    program, given, ints, summary = case.arguments(device)
    names = [name for name, x in case.tensors.items() if x.is_floating_point()]
    known = dict(zip(case.tensors, given))

    def ours(*floats):
        operands = list((known | dict(zip(names, floats))).values())
        return ops.attention_with_stats(program, operands, ints, summary)[0]

    def plain(*floats):
        return case.dense(**case.tensors | dict(zip(names, floats)))

    found = [x.cpu() for x in tensors(transform(ours, *map(known.get, names)))]
    assert_same_gradients(found, tensors(transform(plain, *map(case.tensors.get, names))))


@each_transform
@pytest.mark.parametrize(
    "variant",
    [programs.soft_cap, programs.sinks, programs.weighted, programs.bias, programs.documents],
)
def test_an_op_has_a_rule(reference, transform, variant):
    check_op(transform, variant(Shape(9, 70)), torch.device("cpu"))


@pytest.mark.parametrize(
    "transform", [jvp, *(pytest.param(t, marks=pytest.mark.slow) for t in TRANSFORMS[1:])]
)
def test_the_rules_run_on_each_kernel(transform, kernel, device):
    check_op(transform, programs.causal(Shape(20, 70)), device)


@pytest.mark.parametrize(
    "transform",
    [*TRANSFORMS, third_derivative, second_tangent_of_the_gradient, batch_of_gradients, linearized],
)
def test_the_flash_functions_have_them(reference, transform):
    options = {"causal": True, "softcap": 3.0}
    args = [torch.randn(2, 9, heads, 16) for heads in (4, 2, 2)]

    def plain(*qkv):
        return torch.stack([dense(*(x[n] for x in qkv), **options)[0] for n in range(2)])

    found = transform(lambda *qkv: serving.flash_attn_func(*qkv, **options), *args)
    assert_same_gradients(tensors(found), tensors(transform(plain, *args)))


@pytest.mark.parametrize("transform", [jvp, with_duals])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_flash_function_keeps_its_tangent(reference, transform, backend):
    def function(*qkv):
        return transform(lambda *x: serving.flash_attn_func(*x, causal=True), *qkv)

    args = [torch.randn(2, 9, 2, 16) for _ in "qkv"]
    assert_same(torch.compile(function, backend=backend)(*args), function(*args))


@pytest.mark.parametrize("name", ["sigmoid", "z-loss", "entropy", "of a row", "weight of each key"])
def test_double_backward_under_the_eager_backend(reference, name):
    function, _ = (beyond.WEIGHTS | beyond.STATISTICS | beyond.MAXIMA)[name]
    compiled = torch.compile(function, backend="attnfuse_eager", options={"strict": True})
    args = spellings.inputs_for(function)
    assert_same_gradients(double_backward(compiled, *args), double_backward(function, *args))


def attend(q, k, v):
    return scores(q, k).masked_fill(future(q), -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("transform", [jvp, vmap, grad, gradient_of_each_sample])
def test_compiled_transforms_are_fused_and_can_be_trained(reference, transform):
    def function(*args):
        return transform(attend, *args)

    args = [x.requires_grad_() for x in inputs_for(attend)]
    report = attnfuse.explain(function, **SMALL)(*args)
    assert report.sites and not report.left_alone and not report.errors
    assert_same_gradients(tensors(report.output), tensors(function(*args)))
    found, expected = (loss(lambda x: x)(x) for x in (report.output, function(*args)))
    assert_same_gradients(*(torch.autograd.grad(x, args) for x in (found, expected)))


@pytest.mark.parametrize("transform", [jvp, gradient_of_each_sample])
@torch.no_grad()
def test_inductor_compiles_them(transform):
    args = inputs_for(attend)
    compiled = torch.compile(lambda *x: transform(attend, *x), backend="attnfuse")
    assert_same_gradients(tensors(compiled(*args)), tensors(transform(attend, *args)))
    with ops_run() as names:
        compiled(*args)
    assert fused(names)


@torch.no_grad()
def test_a_detached_score_has_no_tangent(reference):
    def inner(q, k, v):
        s = scores(q, k)
        return (s.detach() + s * 0.5).softmax(-1) @ v, s.amax(-1)

    args = inputs_for(attend)
    report = attnfuse.explain(jvp)(inner, *args)
    assert report.sites
    assert_same(report.output, jvp(inner, *args))


def test_a_region_without_gradients_is_kept_inside_a_transform(reference):
    def inner(q, k, v):
        with torch.no_grad():
            keys = k * 2
        return attend(q, keys + k, v)

    args = [x.requires_grad_() for x in inputs_for(attend)]
    runs = torch.compile(vmap, backend="attnfuse_eager"), vmap
    assert_same_gradients(
        *(torch.autograd.grad(run(inner, *args).sin().sum(), args) for run in runs)
    )
