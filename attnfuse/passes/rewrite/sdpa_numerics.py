"""Making a call of SDPA give what a hand-written softmax gives. It differs in two ways.

It turns some rows that should be NaN into zeros, so that a model which has diverged looks healthy.

And its backward takes `d_out . out` from the rounded result. The scores' gradients then do not sum
to zero, and the queries' gradient is off by that sum times whatever offset the keys share.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat.symints import is_known
from attnfuse.passes.capture.record import derive, derive_whole
from attnfuse.passes.capture.trace import Trace, Value

_VAST = 2.0**56  # products of smaller numbers are finite in float32


def like_a_softmax(
    trace: Trace, sdpa: Any, q: Value, k: Value, v: Value, options: dict[str, Any], learns: bool
) -> Value | None:
    """None if it cannot be done. `learns` says whether the queries need a gradient."""
    is_causal = options["is_causal"]
    # Elsewhere a row is lost only if all its scores are NaN or -inf, and then its first one is.
    any_key_spoils = q.device.type == "cpu" and q.dtype != torch.float32
    if learns and is_causal:  # the keys' mean would let later keys change the last bits of a row
        return None
    if any_key_spoils and is_known(q.sizes[-2] == 1):  # a step would read its keys twice
        return None
    out = derive_whole(trace, sdpa, q, derive(trace, _centred, k) if learns else k, v, **options)
    return derive(trace, partial(_with_nan, is_causal, any_key_spoils), out, q, k)


def _centred(k: Tensor) -> Tensor:
    """A softmax is the same for any shift of its keys. But a key that is much smaller than their
    mean would lose its digits, so there may be only one: a row then sees larger keys too."""
    plain = k.detach().float()
    mean = plain.mean(-2, keepdim=True)
    sizes, shift = plain.abs().amax(-1, keepdim=True), mean.abs().amax(-1, keepdim=True)
    small = ((sizes > 0) & (sizes < shift / 2)).sum(-2, keepdim=True)
    fits = sizes.amax(-2, keepdim=True) < torch.finfo(k.dtype).max / 2
    return k - torch.where(fits & (small <= 1), mean, 0.0).to(k.dtype)


def _with_nan(is_causal: bool, any_key_spoils: bool, out: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """A row of zeros is NaN if its query, or a key that it sees, is vast or NaN."""
    (batch, heads, queries, _), groups = q.shape, q.shape[1] // k.shape[1]
    is_vast = _is_vast(k if any_key_spoils else k[:, :, :1])
    keys, rows = (torch.arange(n, device=q.device)[:, None] for n in (is_vast.shape[2], queries))
    first = torch.where(is_vast, keys if is_causal else 0, queries).amin(2, keepdim=True)
    first = first[:, :, None].expand(-1, -1, groups, -1, -1).reshape(batch, heads, 1, 1)
    is_lost = (out == 0).all(-1, keepdim=True) & (_is_vast(q) | (rows >= first))
    return out * torch.where(is_lost, math.nan, 1.0).to(out.dtype)  # its gradient is NaN too


def _is_vast(x: Tensor) -> Tensor:
    return ~(x.detach().abs().amax(-1, keepdim=True).float() < _VAST)
