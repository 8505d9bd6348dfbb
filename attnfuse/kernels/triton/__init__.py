"""The lowering to Triton. The kernels are in `device`; the rest prints expressions and launches."""

from attnfuse.ir.expr import Operand
from attnfuse.ir.program import Site, Summary, Update
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import AttentionKernel, GradientKernel, SummaryKernel, UpdateKernel
from attnfuse.kernels.triton.backward import GradientLauncher
from attnfuse.kernels.triton.forward import AttentionLauncher, ForwardCode
from attnfuse.kernels.triton.pointwise import Summaries, Writes
from attnfuse.kernels.triton.recurrence import recurrence as recurrence
from attnfuse.kernels.triton.target import require_device as require_device
from attnfuse.kernels.triton.target import target_for


def attention(site: Site, geometry: Geometry) -> AttentionKernel:
    return AttentionLauncher(site, geometry, target_for(site, geometry.device))


def summary(summary: Summary, geometry: Geometry) -> SummaryKernel:
    return Summaries(summary, geometry, target_for(summary, geometry.device))


def update(update: Update, geometry: Geometry) -> UpdateKernel:
    return Writes(update, geometry, target_for(update, geometry.device))


def gradients(site: Site, geometry: Geometry, wanted: tuple[Operand, ...]) -> GradientKernel:
    return GradientLauncher(site, geometry, target_for(site, geometry.device), wanted)


def source(program: Site | Summary | Update, geometry: Geometry) -> str:
    target = target_for(program, geometry.device)
    if isinstance(program, Site):
        return ForwardCode(
            geometry, program, target, visibility(program).summary is not None
        ).source
    if isinstance(program, Summary):
        return Summaries(program, geometry, target).module.source()
    return Writes(program, geometry, target).module.source()
