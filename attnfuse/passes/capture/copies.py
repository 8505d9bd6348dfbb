"""The operators that Inductor may drop, where they come down to a plain copy."""

from attnfuse.passes.capture.trace import AtenOp, Value

# What may come down to a plain copy.
_COPIES = ("clone", "copy", "_to_copy", "cat", "stack", "repeat", "constant_pad_nd", "pow", "roll")


def copied_by(op: AtenOp) -> Value | None:
    """The tensor that Inductor may use in the place of this op's result."""
    is_copy = op.name in _COPIES and len(op.inputs) == len(op.outputs) == 1
    return op.inputs[0] if is_copy and op.inputs[0].dtype == op.outputs[0].dtype else None
