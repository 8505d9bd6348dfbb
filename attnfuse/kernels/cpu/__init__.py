"""The lowering to C++: generated expressions inside the templates of `templates/`."""

from torch import Tensor

from attnfuse.ir.program import Site, Summary, Update
from attnfuse.kernels.cpu.backward import gradients
from attnfuse.kernels.cpu.generate import summary_struct, update_structs
from attnfuse.kernels.cpu.kernel import Kernel, specialize
from attnfuse.kernels.cpu.recurrence import recurrence
from attnfuse.kernels.cpu.runtime import addresses, thread_count
from attnfuse.kernels.cpu.sites import SUMMARY, forward_struct, result_shapes
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import (
    AttentionKernel,
    SummaryKernel,
    Tensors,
    UpdateKernel,
)

__all__ = ["attention", "gradients", "recurrence", "source", "summary", "update"]


def attention(site: Site, geometry: Geometry) -> AttentionKernel:
    call = _kernel(site, geometry).caller()

    def run(tensors: Tensors, summary: Tensor | None, out: Tensor, stats: Tensor | None) -> None:
        call(thread_count(), addresses((*tensors, summary, out, stats)))

    return run


def summary(program: Summary, geometry: Geometry) -> SummaryKernel:
    call = _kernel(program, geometry).caller()
    return lambda tensors, result: call(thread_count(), addresses((*tensors, result)))


def update(program: Update, geometry: Geometry) -> UpdateKernel:
    call = _kernel(program, geometry).caller()
    return lambda tensors: call(thread_count(), addresses(tensors))


def source(program: Site | Summary | Update, geometry: Geometry) -> str:
    return _kernel(program, geometry).variant.source


def _kernel(program: Site | Summary | Update, geometry: Geometry) -> Kernel:
    if isinstance(program, Update):
        return specialize("update", program, geometry, {}, lambda *a: update_structs(program, *a))
    if isinstance(program, Summary):
        return specialize(
            "summary", program, geometry, {SUMMARY: ()}, lambda *a: [summary_struct(program, *a)]
        )
    extras = result_shapes(program, geometry)
    return specialize(
        "forward", program, geometry, extras, lambda *a: [forward_struct(program, *a)]
    )
