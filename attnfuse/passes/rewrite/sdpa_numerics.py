"""Making a call of SDPA give what a hand-written softmax gives. It differs in two ways.

It turns some rows that should be NaN into zeros: see `compat/faults/lost_nan.py`.

And its backward takes `d_out . out` from the rounded result. The scores' gradients then do not sum
to zero, and the queries' gradient is off by that sum times whatever offset the keys share.
"""

import math
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat.faults.lost_nan import with_nan
from attnfuse.compat.symints import is_known
from attnfuse.passes.capture.record import derive, derive_whole
from attnfuse.passes.capture.trace import Trace, Value


def like_a_softmax(
    trace: Trace, sdpa: Any, q: Value, k: Value, v: Value, options: dict[str, Any], learns: bool
) -> Value | None:
    """None if it cannot be done. `learns` says whether the queries need a gradient."""
    is_causal = options["is_causal"]
    if learns and is_causal:  # the keys' mean would let later keys change the last bits of a row
        return None
    is_step, on_cpu = is_known(q.sizes[-2] == 1), q.device.type == "cpu"
    if is_step and on_cpu and q.dtype != torch.float32:  # it would read its keys twice
        return None

    def mended(out: Tensor, q: Tensor, k: Tensor) -> Tensor:
        suspects = k if on_cpu and not is_step else k[:, :, :1]
        return with_nan(out, q, suspects, 0 if is_causal else None)

    out = derive_whole(trace, sdpa, q, derive(trace, _centred, k) if learns else k, v, **options)
    return derive(trace, mended, out, q, k)


def _centred(k: Tensor) -> Tensor:
    """A softmax is the same for any shift of its keys. But a feature that is much smaller than its
    mean would lose its digits, so only one key may have that: a row then sees larger ones too."""
    plain = k.detach()
    mean = plain.mean(-2, keepdim=True)
    small = ((plain != 0) & (plain.abs() < mean.abs() / 2)).sum(-2, keepdim=True)
    fits = (plain - mean).abs().amax(-2, keepdim=True) < math.inf
    return k - mean.masked_fill(~fits | (small > 1), 0.0)
