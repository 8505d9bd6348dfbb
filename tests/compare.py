"""Compiled against eager: values, strides, aliases, mutations and gradients."""

import copy
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from tests.probes import fused, ops_run

TOLERANCE = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass
class Ran:
    sites: int
    updates: int
    softmaxes: int


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def assert_same(found, expected):
    found, expected = tensors(found), tensors(expected)
    assert [(t.dtype, t.shape) for t in found] == [(t.dtype, t.shape) for t in expected]
    for ours, theirs in zip(found, expected):
        strides = [pair for n, *pair in zip(ours.shape, ours.stride(), theirs.stride()) if n > 1]
        assert not ours.numel() or all(a == b for a, b in strides)
        bound = TOLERANCE.get(theirs.dtype, 0)
        ours, theirs = ours.detach().double(), theirs.detach().double()
        torch.testing.assert_close(ours, theirs, rtol=bound, atol=bound, equal_nan=True)


def gradients(output, leaves):
    first = tensors(output)[0]
    weights = torch.randn(first.shape, generator=torch.Generator().manual_seed(0)).to(first)
    return torch.autograd.grad(first, leaves, weights, materialize_grads=True)


def assert_same_gradients(found, expected, computed_in=None):
    """By norm, since a gradient's small entries are differences of large terms."""
    largest = max(gradient.float().norm() for gradient in expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        error, size = (ours - theirs).float().norm(), theirs.float().norm()
        assert error <= 2 * TOLERANCE[computed_in or theirs.dtype] * (size + 0.1 * largest)


def _shared(outputs, inputs):
    """Which outputs are views of an input."""
    given = {t.untyped_storage().data_ptr() for t in tensors(inputs)}
    return [t.untyped_storage().data_ptr() in given for t in tensors(outputs) if t.numel()]


def agree(function, *args, backend="attnfuse_eager", grad=False, dynamic=False, **settings):
    """Assert that compiling changes nothing. Returns a way to run the compiled function again."""
    theirs, ours, again = (copy.deepcopy(args) for _ in range(3))
    leaves = [
        [t.requires_grad_() for t in tensors(given) if grad and t.is_floating_point()]
        for given in (theirs, ours, again)
    ]
    compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True, **settings)
    with torch.set_grad_enabled(grad):
        expected, found = function(*theirs), compiled(*ours)
    assert_same((found, ours), (expected, theirs))
    assert _shared(found, ours) == _shared(expected, theirs)
    if grad:
        both = gradients(found, leaves[1]), gradients(expected, leaves[0])
        assert_same_gradients(*both, computed_in=tensors(expected)[0].dtype)
    return torch.set_grad_enabled(grad)(lambda: compiled(*again))


def compare(function, *args, **settings):
    """`agree`, and then what the compiled function runs."""
    run = agree(function, *args, **settings)
    with ops_run() as names:
        run()
    return Ran(fused(names), names["attnfuse::kv_update"], names["aten::_softmax"])
