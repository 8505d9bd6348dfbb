"""Linear attention as a state that is carried along the tokens. This is its definition.

    state[d, e] = state[d, e] * exp(gate[t]) + k[t, d] * v[t, e]
    out[t, e]   = sum over d of q[t, d] * state[d, e]

A gate only ever multiplies the state, so no decay is divided out, and nothing overflows on the way.
"""

from typing import NamedTuple

import torch
from torch import Tensor

SNAPSHOT_EVERY = 64  # tokens; as in recurrence.h


class Mode(NamedTuple):
    # From the last token to the first. In both directions, gate[t] lies between tokens t - 1 and t.
    reverse: bool = False
    strict: bool = False  # a token does not see itself
    # The delta rule, which is strict: out[t] = v[t] - q[t] . state, and that is stored for v[t].
    solves: bool = False
    gates_values: bool = False  # the gate has a number for each feature of the values, not the keys
    # Also return the state between gate[t] and token t, for every SNAPSHOT_EVERY-th t.
    snapshots: bool = False
    exact_gates: bool = False  # even a tiny gate's gradient keeps its digits, at some cost


class Sequences(NamedTuple):
    """All are float32."""

    q: Tensor  # [batch, tokens, d]
    k: Tensor
    v: Tensor  # [batch, tokens, e]
    gate: Tensor | None  # [batch, tokens, 1 or d or e]: a decay's logarithm
    state: Tensor | None  # [batch, d, e]; None for zeros


class Results(NamedTuple):
    out: Tensor
    state: Tensor
    snapshots: Tensor  # [batch, count, d, e]


def snapshot_count(tokens: int, mode: Mode) -> int:
    """Never 1, for which PyTorch would guard."""
    return tokens // SNAPSHOT_EVERY + 2 if mode.snapshots else 0


def reference(inputs: Sequences, mode: Mode) -> Results:
    q, k, v, gate, state = inputs
    batch, tokens, keys, values = *q.shape, v.shape[-1]
    state = (q.new_zeros(batch, keys, values) if state is None else state).double()
    decays = (q.new_zeros(batch, tokens, 1) if gate is None else gate).double().exp()
    decays = decays.unsqueeze(2 if mode.gates_values else 3)
    outs, snapshots = [], [torch.zeros_like(state)] * snapshot_count(tokens, mode)
    for t in range(tokens)[:: -1 if mode.reverse else 1]:
        before = state if mode.reverse else state * decays[:, t]
        seen = (q[:, t, :, None] * before).sum(1)
        stored = v[:, t] - seen if mode.solves else v[:, t]
        own = 0.0 if mode.strict else (q[:, t] * k[:, t]).sum(-1, keepdim=True) * stored
        outs.append(stored if mode.solves else seen + own)
        after = before + k[:, t, :, None] * stored[:, None]
        if mode.snapshots and t % SNAPSHOT_EVERY == 0:
            snapshots[t // SNAPSHOT_EVERY] = after if mode.reverse else before
        state = after * decays[:, t] if mode.reverse else after
    out = torch.stack(outs[:: -1 if mode.reverse else 1], 1) if outs else v.clone()
    kept = torch.stack(snapshots, 1) if snapshots else q.new_empty(batch, 0, keys, values)
    return Results(out.float(), state.float(), kept.float())
