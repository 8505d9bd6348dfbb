"""In an export, a view that merges dimensions gets a stride like min(8 * n, 24 * n) (torch 2.11).

Export cannot prove the guards on that, and so refuses a dynamic length.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from attnfuse.compat import patches


def simplified() -> AbstractContextManager[None]:
    if torch.__version__ >= "2.13":
        return nullcontext()
    return patches.replaced(torch._prims, "_collapse_view_helper", _merge)


def _merge(
    original: Callable[..., Any], x: Tensor, first: int, last: int, *args: Any, **kwargs: Any
) -> Any:
    shape, strides = original(x, first, last, *args, **kwargs)
    others = x.stride()[first:last]
    if strides and others and all(statically_known_true(x.stride(last) <= s) for s in others):
        strides = (*strides[:first], x.stride(last), *strides[first + 1 :])
    return shape, strides
