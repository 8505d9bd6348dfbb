"""A function against its compiled self, over calls that may do more than call it."""

import pytest
import torch

from tests.probes import fused, ops_run

both_backends = pytest.mark.parametrize("backend", ["attnfuse", "attnfuse_eager"])


def attend(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def learnt(*shape):
    return torch.randn(shape, requires_grad=True)


def qkv(length=10, grad=False):
    return [torch.randn(2, 2, length, 8, requires_grad=grad) for _ in range(3)]


def hidden(length=10):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def _observed(function, make, then):
    torch.manual_seed(1)
    args = make()
    out = function(*args)
    flags = out.stride(), out.dtype, out.requires_grad
    numbers = [out.detach().clone(), *(x.detach().clone() for x in args)]
    then(out, *args)
    if out.requires_grad:
        leaves = [x for x in args if x.requires_grad]
        upstream = torch.arange(out.numel()).view(out.shape).cos().to(out.dtype)
        numbers += torch.autograd.grad(out, leaves, upstream, materialize_grads=True)
    return flags, numbers


def sites_if_equal(function, *makers, then=lambda *_: None, backend="attnfuse_eager", **settings):
    """Assert that each call agrees with eager's, with `then(result, *arguments)` run before its
    backward. Returns how many sites were fused in the last."""
    compiled = torch.compile(function, backend=backend, **settings)
    for make in makers:
        torch.manual_seed(1)
        compiled(*make())  # the call that is compared is then a warm one, as most of a user's are
        flags, numbers = _observed(function, make, then)
        our_flags, our_numbers = _observed(compiled, make, then)
        assert our_flags == flags
        for ours, theirs in zip(our_numbers, numbers, strict=True):
            bound = 2e-4 * max(theirs.double().abs().nan_to_num(posinf=0).max(), 1)
            torch.testing.assert_close(ours, theirs, rtol=0, atol=bound)
    # The profiler makes a graph go through the dispatcher, which a user's call does not.
    torch.manual_seed(1)
    args = makers[-1]()
    with ops_run() as names:
        compiled(*args)
    return fused(names)
