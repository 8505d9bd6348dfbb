"""The gradient of a recurrence's gate: the sum of state * d_state where that gate stands."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse.ir.recurrence import SNAPSHOT_EVERY, Sequences

_CLOSED = -30.0  # a lower gate has a gradient far below the rounding of its neighbours'


def by_differences(gate: Tensor, known: Tensor, changes: Tensor, every: int | None) -> Tensor:
    """From its values at `every`-th gate, or at the first alone, and each token's change to it.

    Its error is that of the neighbouring gates' gradients, as it is through eager's `cumsum`.
    """
    if gate.shape[-1] == 1:
        known, changes = known.sum(-1, keepdim=True), changes.sum(-1, keepdim=True)
    before = changes.double().cumsum(1) - changes
    number = torch.arange(gate.shape[1], device=gate.device)
    number = number // every if every else number * 0
    since = (before - before.index_select(1, number * (every or 0))).float()
    return (known.index_select(1, number) + since).masked_fill(gate < _CLOSED, 0.0)


def by_pairs(
    inputs: Sequences, d_out: Tensor, states: Tensor, d_states: Tensor, d_final: Tensor
) -> Tensor:
    """Of one gate for each token, going forward. The states are snapshots, [batch, count, e, d].

    It sums only pairs of a key before the gate and a query after it, so even a tiny gate's gradient
    keeps its digits. In a chunk, the first state counts as a key and the last as a query.
    """
    size, tokens, count = SNAPSHOT_EVERY, d_out.shape[1], states.shape[1]
    place = torch.arange(count, device=d_out.device)
    later = (place + 1).clamp(max=count - 1)
    is_last = ((place + 1) * size >= tokens)[:, None, None]
    d_states = torch.where(is_last, d_final[:, None], d_states.index_select(1, later))
    q, k, v, gate, d_out = (
        F.pad(x.float(), (0, 0, 0, count * size - tokens)).unflatten(1, (count, size))  # type: ignore[union-attr]
        for x in (*inputs[:4], d_out)
    )
    gate = torch.cat([gate, gate.index_select(1, later)[:, :, :1]], 2)
    decay = gate.expand(-1, -1, -1, size).tril(-1).cumsum(2).exp()
    with torch.autocast(q.device.type, enabled=False):
        of_keys = (q @ k.mT) * (d_out @ v.mT), ((v @ d_states) * k).sum(-1)[:, :, None]
        of_state = (d_out @ states * q).sum(-1), (states * d_states).sum((2, 3))[..., None]
    first = torch.cat(of_state, 2)[..., None] * decay[..., :1]
    pairs = torch.cat([first, (torch.cat(of_keys, 2) * decay)[..., :-1]], 3)
    return pairs.cumsum(3).tril().sum(2).flatten(1)[:, :tokens, None]
