"""SDPA's fused kernels give zeros for some rows that a softmax makes NaN (2.11 to 2.16), so that a
model which has diverged looks healthy.

On a GPU a row is lost only if all its scores are NaN or -inf, and then its first one is. On a CPU,
in half precision, any key can spoil it. Nothing here names a dtype, as an export may be cast later.
"""

import math

import torch
from torch import Tensor

_VAST = 2.0**56  # products of smaller numbers are finite in float32


def with_nan(out: Tensor, q: Tensor, k: Tensor, reach: int | None) -> Tensor:
    """A row of zeros becomes NaN if its query, or one of these keys that it sees, is vast or NaN.
    Row i sees the keys up to i + reach, or all of them."""
    (batch, heads, queries, _), groups = q.shape, q.shape[1] // k.shape[1]
    keys, rows = (torch.arange(n, device=q.device)[:, None] for n in (k.shape[2], queries))
    first = torch.where(_is_vast(k), 0 if reach is None else keys - reach, queries).amin(2, True)
    first = first[:, :, None].expand(-1, -1, groups, -1, -1).reshape(batch, heads, 1, 1)
    is_lost = (out == 0).all(-1, keepdim=True) & (_is_vast(q) | (rows >= first))
    # By a product, so that the gradient is NaN too.
    return out * torch.ones_like(out[..., :1]).masked_fill(is_lost, math.nan)


def _is_vast(x: Tensor) -> Tensor:
    return ~(x.detach().abs().amax(-1, keepdim=True).float() < _VAST)
