"""The lowering to C++: generated expressions inside the templates of `templates/`."""

from collections.abc import Sequence

from torch import Tensor

from attnfuse.ir.expr import Operand
from attnfuse.ir.program import Site, Summary, Update
from attnfuse.kernels import reference
from attnfuse.kernels.cpu.generate import summary_struct, update_structs
from attnfuse.kernels.cpu.kernel import Kernel, specialize
from attnfuse.kernels.cpu.runtime import thread_count
from attnfuse.kernels.cpu.sites import STATS, SUMMARY, forward_struct, result_of
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import (
    AttentionKernel,
    GradientKernel,
    SummaryKernel,
    Tensors,
    UpdateKernel,
)


def attention(site: Site, geometry: Geometry) -> AttentionKernel:
    call = _kernel(site, geometry).caller()

    def run(tensors: Tensors, summary: Tensor | None, out: Tensor, stats: Tensor | None) -> None:
        call(thread_count(), _addresses((*tensors, summary, out, stats)))

    return run


def summary(program: Summary, geometry: Geometry) -> SummaryKernel:
    call = _kernel(program, geometry).caller()
    return lambda tensors, result: call(thread_count(), _addresses((*tensors, result)))


def update(program: Update, geometry: Geometry) -> UpdateKernel:
    call = _kernel(program, geometry).caller()
    return lambda tensors: call(thread_count(), _addresses(tensors))


def gradients(site: Site, geometry: Geometry, wanted: tuple[Operand, ...]) -> GradientKernel:
    return reference.gradients(site, geometry, wanted)


def source(program: Site | Summary | Update, geometry: Geometry) -> str:
    return _kernel(program, geometry).variant.source


def _kernel(program: Site | Summary | Update, geometry: Geometry) -> Kernel:
    if isinstance(program, Update):
        return specialize("update", program, geometry, {}, lambda *a: update_structs(program, *a))
    if isinstance(program, Summary):
        return specialize(
            "summary", program, geometry, {SUMMARY: ()}, lambda *a: [summary_struct(program, *a)]
        )
    extras = _results(program, geometry)
    return specialize(
        "forward", program, geometry, extras, lambda *a: [forward_struct(program, *a)]
    )


def _results(site: Site, geometry: Geometry) -> dict[Operand, Sequence[int]]:
    stats = [] if site.stats is None else [2, *site.stats.sizes(geometry.ints)]
    return {SUMMARY: (), result_of(site): site.out.sizes(geometry.ints), STATS: stats}


def _addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
