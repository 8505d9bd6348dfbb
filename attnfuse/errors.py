"""The errors that attnfuse raises."""


class ProgramError(ValueError):
    """A program is malformed, past a limit, or does not fit the tensors it was given."""


class IndexOutOfRange(IndexError, RuntimeError):
    """A tensor holds an index outside its range. Eager raises either base, by operator."""


class UnfusedAttention(RuntimeError):
    """Strict mode met attention that could not be fused."""
