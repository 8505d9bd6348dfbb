"""A state that is carried along the tokens, in registers: see `ir/recurrence.py`."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit(do_not_specialize=["tokens", "snapshot_count"])
def carry(
    q: tensor,
    k: tensor,
    v: tensor,
    gate: tensor,
    initial: tensor,
    out: tensor,
    final: tensor,
    snapshots: tensor,
    tokens: tensor,
    snapshot_count: tensor,
    P: constexpr,
) -> None:
    """A program takes one batch entry, and a strip of its values' features."""
    entry = tl.program_id(0).to(tl.int64)
    d, e = tl.arange(0, P.HEIGHT), tl.program_id(1) * P.WIDTH + tl.arange(0, P.WIDTH)
    has_d, has_e = d < P.KEYS, e < P.VALUES
    cells, has_cell = d[:, None] * P.VALUES + e[None, :], has_d[:, None] & has_e[None, :]
    state = tl.zeros([P.HEIGHT, P.WIDTH], tl.float32)
    if P.HAS_STATE:
        state = tl.load(initial + entry * (P.KEYS * P.VALUES) + cells, has_cell, 0.0)
    features = tl.minimum(e[None, :] if P.GATES_VALUES else d[:, None], P.GATES - 1)
    lost = tl.zeros(features.shape, tl.float32)
    # One long sum would gather rounding error, so the state is settled * exp(level) + recent.
    settled, level, recent = state, tl.zeros_like(lost), tl.zeros_like(state)
    for step in range(tokens):
        token = tokens - 1 - step if P.REVERSE else step
        place = entry * tokens + token
        query = tl.load(q + place * P.KEYS + d, has_d, 0.0)
        key = tl.load(k + place * P.KEYS + d, has_d, 0.0)
        value = tl.load(v + place * P.VALUES + e, has_e, 0.0)
        if P.GATES > 0:
            own = tl.load(gate + place * P.GATES + features)
            factor, lost = _decay(own, lost)
            if not P.REVERSE:
                level, recent = level + own, recent * factor
        faded, rest = _decay(level, 0.0)
        before = settled * faded + recent
        seen = tl.sum(query[:, None] * before, 0)
        if P.SOLVES:
            value -= seen
            seen = value
        elif not P.STRICT:
            seen += tl.sum(query * key) * value
        tl.store(out + place * P.VALUES + e, seen, has_e)
        recent += key[:, None] * value[None, :]
        if token % P.EVERY == 0:
            settled = settled * faded + recent
            level, recent = rest, tl.zeros_like(recent)
            if P.SNAPSHOTS:
                number = entry * snapshot_count + token // P.EVERY
                kept = settled if P.REVERSE else before
                tl.store(snapshots + number * (P.KEYS * P.VALUES) + cells, kept, has_cell)
        if P.GATES > 0 and P.REVERSE:
            level, recent = level + own, recent * factor
    state = settled * _decay(level, 0.0)[0] + recent
    tl.store(final + entry * (P.KEYS * P.VALUES) + cells, state, has_cell)


@triton.jit
def _decay(gate: tensor, lost: tensor) -> tuple[tensor, tensor]:
    """exp(gate), and what its rounding lost, which the next gate makes up for."""
    x = gate + lost
    step = x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    near, is_near = step + 1, tl.abs(x) < 0.125
    return tl.where(is_near, near, tl.exp(x)), tl.where(is_near, step - (near - 1), 0.0)
