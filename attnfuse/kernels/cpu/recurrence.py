"""A state that is carried along the tokens: the call of `templates/recurrence.h`."""

import struct

from attnfuse.ir.recurrence import Mode, Results, Sequences
from attnfuse.kernels.cpu import isa, runtime, tape


def recurrence(inputs: Sequences, mode: Mode, results: Results) -> None:
    gates = 0 if inputs.gate is None else inputs.gate.shape[-1]
    sizes = *inputs.q.shape, inputs.v.shape[-1], gates, results.snapshots.shape[1]
    numbers = struct.pack("10q", *sizes, mode.reverse, mode.strict, mode.solves, mode.gates_values)
    call = runtime.caller(tape.entry("recurrence", isa.chosen()), numbers)
    call(runtime.thread_count(), runtime.addresses((*inputs, *results)))
