"""`torch.ops.attnfuse.linear_attention`: a recurrence, whose gradients are recurrences too."""

from typing import Any

import torch
from torch import Tensor

from attnfuse.compat import autograd, transforms
from attnfuse.errors import ProgramError
from attnfuse.ir.program import FLOAT_DTYPES
from attnfuse.ir.recurrence import (
    SNAPSHOT_EVERY,
    Mode,
    Results,
    Sequences,
    reference,
    snapshot_count,
)
from attnfuse.kernels.lowering import Unavailable
from attnfuse.runtime import first_call, gate_gradients, library, lowerings


def carried(inputs: Sequences, mode: Mode) -> Results:
    return Results(*recurrence(*inputs, list(mode)))


def _allocated(*args: Any) -> list[Tensor]:
    (q, k, v, gate, state), mode = args[:5], Mode(*args[5])
    if q.ndim != 3 or k.shape != q.shape or v.shape[:-1] != q.shape[:-1]:
        raise ProgramError("attnfuse: q, k and v must be [batch, tokens, features]")
    (batch, tokens, keys), values = q.shape, v.shape[-1]
    width = values if mode.gates_values else keys
    if gate is not None and gate.shape not in ((batch, tokens, 1), (batch, tokens, width)):
        raise ProgramError(
            "attnfuse: the gate needs one number for each token, or for each feature"
        )
    if state is not None and state.shape != (batch, keys, values):
        raise ProgramError("attnfuse: the state must be [batch, keys' features, values' features]")
    if any(
        x is not None and (x.dtype not in FLOAT_DTYPES or x.device != q.device) for x in args[:5]
    ):
        raise ProgramError("attnfuse: a recurrence takes tensors of floats, on one device")
    if mode.solves and (mode.gates_values or not mode.strict):
        raise ProgramError("attnfuse: the delta rule is strict, and has no gate on the values")
    if mode.exact_gates and (mode.reverse or gate is None or gate.shape[-1] != 1):
        raise ProgramError("attnfuse: exact gates go forward, and have one number for each token")
    like = q.new_empty(0, dtype=torch.float32)
    snapshots = like.new_zeros(batch, snapshot_count(tokens, mode), keys, values)
    return [like.new_empty(v.shape), like.new_empty(batch, keys, values), snapshots]


def _run(*args: Any) -> list[Tensor]:
    results, mode = Results(*_allocated(*args)), Mode(*args[5])
    inputs = Sequences(*(x if x is None else x.float().contiguous() for x in args[:5]))  # type: ignore[arg-type]
    try:
        if not lowerings.serves(device := inputs.q.device):
            raise Unavailable(f"there are no kernels for {device.type} tensors")
        name = lowerings.choose(device, lowerings.forced())
        if results.out.numel():
            lowerings.lowering(name).recurrence(inputs, mode, results)
            if name != "reference" and first_call.applies_to(device):
                first_call.check_recurrence(inputs, mode, results.out)
            return list(results)
    except Unavailable as error:
        lowerings.warn_once(f"linear attention runs on the PyTorch reference, because {error}")
    return list(reference(inputs, mode))


def _in_plain_pytorch(*args: Any) -> list[Tensor]:
    lowerings.warn_once("under forward mode or torch.func, linear attention runs on the reference")
    return list(reference(Sequences(*args[:5]), Mode(*args[5])))


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mode: Mode, *inputs: Any) -> Any:
        with autograd.below_autograd():
            results = carried(Sequences(*inputs), mode)
        ctx.mode = mode
        ctx.save_for_backward(*inputs, results.out if mode.solves else None)
        ctx.mark_non_differentiable(results.snapshots)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> Any:
        *given, solved = ctx.saved_tensors
        inputs, (d_out, d_state, _), mode = Sequences(*given), seeds, ctx.mode
        q, k, v, gate, _ = inputs
        back = Mode(not mode.reverse, True, mode.solves, mode.gates_values)
        d_v = carried(Sequences(k, q, d_out, gate, -d_state if mode.solves else d_state), back).out
        if mode.solves:  # solved = v - attention(q, k, solved)
            inputs, d_out = inputs._replace(v=solved), -d_v
        wants_gate = ctx.needs_input_grad[4]
        d_q, d_k, d_gate, d_initial = _of_the_scores(inputs, mode, d_out, d_state, d_v, wants_gate)
        if not mode.strict:
            of_score, score = ((a * b).sum(-1, keepdim=True) for a, b in ((d_out, v), (q, k)))
            d_q, d_k, d_v = d_q + of_score * k, d_k + of_score * q, d_v + score * d_out
        return None, d_q, d_k, d_v, d_gate, None if inputs.state is None else d_initial


def _of_the_scores(
    inputs: Sequences, mode: Mode, d_out: Tensor, d_state: Tensor, d_v: Tensor, wants_gate: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """For a strict recurrence: the gradients of q, k, the gate and the first state."""
    q, k, v, gate, state = inputs
    has_snapshots = wants_gate and not torch.is_grad_enabled()  # they have no gradient themselves
    turned = Mode(mode.reverse, True, False, not mode.gates_values, has_snapshots)
    along = carried(Sequences(d_out, v, k, gate, None if state is None else state.mT), turned)
    back = carried(
        Sequences(v, d_out, q, gate, d_state.mT), turned._replace(reverse=not mode.reverse)
    )
    if gate is None or not wants_gate:
        return along.out, back.out, None, back.state.mT

    if mode.exact_gates and has_snapshots:
        states = along.snapshots, back.snapshots, d_state.mT
        return along.out, back.out, gate_gradients.by_pairs(inputs, d_out, *states), back.state.mT
    if mode.gates_values:
        out = carried(inputs, Mode(mode.reverse, True, False, True)).out
        changes = v * d_v - out * d_out
    else:
        changes = k * back.out - q * along.out
    if has_snapshots:
        known = along.snapshots * back.snapshots
    elif mode.reverse:
        known = (along.state * d_state.mT)[:, None]
    else:
        known = (back.state * (0.0 if state is None else state.mT))[:, None]
    d_gate = gate_gradients.by_differences(
        gate,
        known.sum(3 if mode.gates_values else 2),
        -changes if mode.reverse else changes,
        SNAPSHOT_EVERY if has_snapshots else None,
    )
    return along.out, back.out, d_gate, back.state.mT


def _with_autograd(*args: Any) -> list[Tensor]:
    tensors = [x for x in args[:5] if x is not None]
    if autograd.in_forward_mode() and autograd.may_have_tangents(tensors):
        return _in_plain_pytorch(*args)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return list(_Recurrence.apply(Mode(*args[5]), *args[:5]))
    with autograd.below_autograd():
        return recurrence(*args)


recurrence = library.define(
    "linear_attention(Tensor q, Tensor k, Tensor v, Tensor? gate, Tensor? state,"
    " bool[6] mode) -> Tensor[]",
    _run,
    _allocated,
)
library.library.impl(recurrence, _with_autograd, "Autograd")
transforms.add_rule(library.library, recurrence, _in_plain_pytorch)
library.library.impl(
    recurrence, transforms.for_each_sample(recurrence), transforms.BATCHED_GRADIENTS
)
