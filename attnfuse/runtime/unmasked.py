"""`torch.ops.attnfuse.unmasked_linear_attention`: (q @ k.mT) @ v, in the cheaper order."""

from typing import Any

import torch
from torch import Tensor

from attnfuse.compat import autograd, transforms
from attnfuse.runtime import library


def _in_the_other_order(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The state is a long sum, which float16 could not hold."""
    with torch.autocast(q.device.type, enabled=False):
        return (q.float() @ (k.float().mT @ v.float())).contiguous()


def _fake(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
    return q.new_empty((*batch, q.shape[-2], v.shape[-1]), dtype=torch.float32)


class _Unmasked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        with autograd.below_autograd():
            return attend(*inputs)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> Any:
        (q, k, v), (d_out,) = ctx.saved_tensors, seeds
        found = attend(d_out, v, k), attend(v, d_out, q), attend(k, q, d_out)
        return tuple(gradient.sum_to_size(x.shape) for gradient, x in zip(found, (q, k, v)))


def _with_autograd(*inputs: Tensor) -> Tensor:
    if autograd.in_forward_mode():
        return _in_the_other_order(*inputs)
    return _Unmasked.apply(*inputs)


attend = library.define(
    "unmasked_linear_attention(Tensor q, Tensor k, Tensor v) -> Tensor", _in_the_other_order, _fake
)
library.library.impl(attend, _with_autograd, "Autograd")
transforms.add_rule(library.library, attend, _in_the_other_order)
