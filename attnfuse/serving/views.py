"""Ops that write to a view of a larger tensor, in compiled code too.

Given a view such as `kv_cache[1]`, a mutating op makes Inductor copy the pool, and under dynamic
shapes write at the wrong offset. So when a graph is functionalised, each such op turns into a twin
that takes the whole base tensor and the view's geometry, and makes the view again when it runs.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from attnfuse.ops import define
from attnfuse.torch_internals import traced_base


def define_for_views(name: str, arguments: str, run: Callable[..., None]) -> Callable[..., None]:
    """Define the twin of `run(view, *arguments)`, and return a function that calls it likewise."""

    def run_in_base(base: Tensor, size: Any, stride: Any, offset: int, *rest: Any) -> None:
        run(base.as_strided(size, stride, base.storage_offset() + offset), *rest)

    geometry = "Tensor(a!) base, SymInt[] size, SymInt[] stride, SymInt offset"
    twin = define(f"{name}({geometry}, {arguments}) -> ()", run_in_base, lambda *args: None)

    def call(view: Tensor, *rest: Any) -> None:
        base = traced_base(view)
        twin(base, view.shape, view.stride(), view.storage_offset() - base.storage_offset(), *rest)

    return call
