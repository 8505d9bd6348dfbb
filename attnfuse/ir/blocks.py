"""A program of the user's own operators, to be run on a block of rows at a time.

It travels as the text of a Python literal, which is parsed and never run. In an argument of a step,
a tuple stands for what a literal cannot say:

    ('tensor', 3)                an input, or a result of an earlier step, counted together
    ('int', 0)                   one of the call's ints
    ('size', 8, 'rows', 'keys')  a number times the block's rows, its keys or both
    ('float', '-inf')    ('torch', 'float32')    ('device', 'cpu')
"""

import ast
from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from attnfuse.errors import ProgramError

VERSION = 1
Merge = Literal["sum", "max", "min"]


class Slot(NamedTuple):
    """A tensor's dimensions that run along the rows and the keys. One with no rows is shared by
    all the blocks or, if it is a result, merged from theirs."""

    rows: int | None = None
    keys: int | None = None


class Result(NamedTuple):
    slot: Slot
    tensor: int
    shape: list[Any]
    dtype: str
    merge: Merge
    sources: list[int]  # the inputs that its gradient reaches


class Operation(NamedTuple):
    operator: str  # of ATen, such as "bmm.default"
    args: list[Any]
    kwargs: dict[str, Any]
    results: int  # how many tensors it returns


class Mask(NamedTuple):
    """Keys count for nothing where all of a program's masks hold their `hiding` value."""

    tensor: int
    keys: int  # the dimension
    hiding: Any


class Pullback(NamedTuple):
    """It takes a program's inputs and then gradients of `results`, and gives those of `inputs`.
    With `keeps_results`, all the program's own results come first."""

    inputs: list[int]
    results: list[int]
    keeps_results: bool = False


@dataclass(frozen=True)
class Blocks:
    inputs: list[Slot]
    steps: list[Operation]
    results: list[Result]
    row_bytes: Any  # of the largest tensor that a step makes
    block_bytes: int  # what that tensor should take
    masks: list[Mask]
    derivatives: list[Pullback]  # each is taken of the program with all the earlier ones

    def derived(self, derivative: Pullback) -> "Blocks":
        return replace(self, derivatives=[*self.derivatives, derivative])


def dumps(program: Blocks) -> str:
    return repr([VERSION, *map(_plain, astuple(program))])


def _plain(part: Any) -> Any:
    """Records become lists. A tagged argument stays a tuple."""
    return list(map(_plain, part)) if isinstance(part, list) or hasattr(part, "_fields") else part


@lru_cache(maxsize=1024)
def loads(text: str) -> Blocks:
    try:
        version, *parts = ast.literal_eval(text)
        if version != VERSION:
            raise ValueError(f"it has version {version!r}, and this release reads {VERSION}")
        inputs, steps, results, row_bytes, block_bytes, masks, derivatives = parts
        return Blocks(
            [Slot(*each) for each in inputs],
            [Operation(*each) for each in steps],
            [Result(Slot(*slot), *rest) for slot, *rest in results],
            row_bytes,
            block_bytes,
            [Mask(*each) for each in masks],
            [Pullback(*each) for each in derivatives],
        )
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError) as error:
        raise ProgramError(f"attnfuse: a program of blocks cannot be read: {error}") from None
