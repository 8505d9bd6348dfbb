"""Ops that write to a view of a larger tensor, in compiled code too.

Given a view such as `kv_cache[1]`, a mutating op makes Inductor copy the pool, and under dynamic
shapes write at the wrong offset. So when a graph is functionalised, each such op turns into a twin
that takes the whole base tensor and the view's geometry, and makes the view again when it runs.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from attnfuse.ops import define
from attnfuse.torch_internals.functional import current_value, traced_base


def define_for_views(name: str, arguments: str, run: Callable[..., None]) -> Callable[..., None]:
    """Define the twin of `run(view, *arguments)`, and return a function that calls it likewise."""

    def run_in_base(
        base: Tensor, dtype: Any, size: Any, stride: Any, skip: int, *rest: Any
    ) -> None:
        offset = (base.storage_offset() * base.itemsize + skip) // dtype.itemsize
        run(
            base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, size, stride), *rest
        )

    view = "Tensor(a!) base, ScalarType dtype, SymInt[] size, SymInt[] stride, SymInt skip_bytes"
    twin = define(f"{name}({view}, {arguments}) -> ()", run_in_base, lambda *args: None)

    def call(view: Tensor, *rest: Any) -> None:
        base = traced_base(view)
        part, whole = current_value(view), current_value(base)
        skip = part.storage_offset() * part.itemsize - whole.storage_offset() * whole.itemsize
        twin(base, view.dtype, view.shape, part.stride(), skip, *rest)

    return call
