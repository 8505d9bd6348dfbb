"""A state that is carried along the tokens: the launch of `device/recurrence.py`."""

import triton

from attnfuse.ir.recurrence import SNAPSHOT_EVERY, Mode, Results, Sequences
from attnfuse.kernels.triton import runtime
from attnfuse.kernels.triton.device.recurrence import carry
from attnfuse.kernels.triton.target import require_device

_CELLS = 2048  # of the state, in one program's registers


def recurrence(inputs: Sequences, mode: Mode, results: Results) -> None:
    q = inputs.q
    require_device(q.device)
    batch, tokens, keys, values = *q.shape, inputs.v.shape[-1]
    height = triton.next_power_of_2(max(keys, 1))
    width = min(triton.next_power_of_2(values), max(_CELLS // height, 1))
    static = runtime.Static(
        KEYS=keys,
        VALUES=values,
        HEIGHT=height,
        WIDTH=width,
        GATES=0 if inputs.gate is None else inputs.gate.shape[-1],
        HAS_STATE=inputs.state is not None,
        EVERY=SNAPSHOT_EVERY,
        **{name.upper(): is_set for name, is_set in mode._asdict().items()},
    )
    tensors = (results.out if x is None or not x.numel() else x for x in (*inputs, *results))
    arguments = *tensors, tokens, results.snapshots.shape[1], static
    runtime.run([runtime.Launch(carry, (batch, triton.cdiv(values, width)), arguments)], q.device)
