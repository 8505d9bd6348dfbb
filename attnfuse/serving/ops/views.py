"""Ops that write to a view of a larger tensor, in compiled code too.

Given a view such as `kv_cache[1]`, a mutating op makes Inductor copy the pool, and under dynamic
shapes write at the wrong offset. So when a graph is functionalised, each such op is replaced by one
that takes the whole base tensor and the view's geometry, and makes the view again when it runs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat.functional import current_value, traced_base
from attnfuse.runtime.library import define


def place_of(view: Tensor | None) -> tuple[Tensor | None, torch.dtype | None, list[int]]:
    """While functionalising: the base, the dtype, and [bytes to skip, *sizes, *strides]."""
    if view is None:
        return None, None, []
    base = traced_base(view)
    if base is view:
        return base, view.dtype, []
    skip, stride = _skip_and_stride(view, base)
    return base, view.dtype, [skip, *view.shape, *stride]


def view_at(base: Tensor, dtype: torch.dtype, place: list[int]) -> Tensor:
    """While running: the view that `place_of` described."""
    if not place:
        return base
    offset = (base.storage_offset() * base.itemsize + place[0]) // dtype.itemsize
    rank = len(place) // 2
    size, stride = place[1 : 1 + rank], place[1 + rank :]
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, size, stride)


def define_for_views(name: str, arguments: str, run: Callable[..., None]) -> Callable[..., None]:
    """Define that op for `run(view, *arguments)`. The result is called just as `run` is."""

    def run_in_base(
        base: Tensor, dtype: Any, size: Any, stride: Any, skip: int, *rest: Any
    ) -> None:
        run(view_at(base, dtype, [skip, *size, *stride]), *rest)

    view = "Tensor(a!) base, ScalarType dtype, SymInt[] size, SymInt[] stride, SymInt skip_bytes"
    op = define(f"{name}({view}, {arguments}) -> ()", run_in_base, lambda *args: None)

    def call(view: Tensor, *rest: Any) -> None:
        base = traced_base(view)
        skip, stride = _skip_and_stride(view, base)
        op(base, view.dtype, view.shape, stride, skip, *rest)

    return call


def _skip_and_stride(view: Tensor, base: Tensor) -> tuple[Any, tuple[int, ...]]:
    part, whole = current_value(view), current_value(base)
    skip = part.storage_offset() * part.itemsize - whole.storage_offset() * whole.itemsize
    return skip, part.stride()
