"""What a lowering provides: for a program and a geometry, a function that runs it.

A site arrives with its scales moved (`ir/transforms/scales.py`). Preparing may be slow and is
cached. The function is the hot path, and may be called from several threads. It verifies the
program's checks before it writes anything. Any size may be zero. Both may raise `Unavailable`,
and have then changed no operand.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from attnfuse.errors import ProgramError
from attnfuse.ir.build import exact_in
from attnfuse.ir.expr import Operand
from attnfuse.ir.primitives import ROUNDING_TO
from attnfuse.ir.program import Site, Summary, Update
from attnfuse.ir.recurrence import Mode, Results, Sequences
from attnfuse.kernels.geometry import Geometry

Tensors = Sequence[Tensor]

# (operands, summary, out, stats). The results are contiguous, and `stats` is None unless the
# site has them. Without the summary that `visibility(site)` describes, no tile counts as full.
AttentionKernel = Callable[[Tensors, Tensor | None, Tensor, Tensor | None], None]
# (operands, result)
SummaryKernel = Callable[[Tensors, Tensor], None]
# (operands)
UpdateKernel = Callable[[Tensors], None]


class Seeds(NamedTuple):
    """What a backward pass starts from. All are contiguous."""

    out: Tensor  # in the site's `result_dtype`
    stats: Tensor
    d_out: Tensor
    d_stats: Tensor  # the gradient of stats[1:]


# (operands, summary, seeds) -> a new contiguous gradient for each wanted operand, in its dtype.
# The formulas are in `ir/reductions.py`.
# Their NOISE is sum(abs(d_out * out)) * relative_noise(site).
# A kernel whose sums have no set order says so by an attribute `uses_atomics`.
GradientKernel = Callable[[Tensors, Tensor | None, Seeds], list[Tensor]]
# (operands, summary, d_out, rows, gradients): it adds to gradients that are float32 zeros. `rows`
# stacks the stats, their gradients, OF_RESULT and NOISE.
AddingKernel = Callable[[Tensors, Tensor | None, Tensor, Tensor, Tensors], None]


def relative_noise(site: Site) -> float:
    """A kernel may round the weights to the precision of the values or of the result."""
    halves = [h for h in ROUNDING_TO if site.dtype == h or exact_in(site.value, h)]
    return max([2.0**-19, *(2 * torch.finfo(half).eps for half in halves)])


def with_row_sums(site: Site, wanted: tuple[Operand, ...], add: AddingKernel) -> GradientKernel:
    """For a lowering that leaves the sums over features and the casts to PyTorch."""
    assert site.stats is not None
    index, positions = site.out.index, [site.operands.index(operand) for operand in wanted]
    features = [dim for dim, entry in enumerate(index) if site.feature in entry.axes]
    if not features or tuple(x for x in index if site.feature not in x.axes) != site.stats.index:
        raise ProgramError("attnfuse: for gradients, stats must be the result less its features")
    noise = relative_noise(site)

    def run(tensors: Tensors, summary: Tensor | None, seeds: Seeds) -> list[Tensor]:
        out, stats, d_out, d_stats = seeds
        if site.reducer.reads_result:
            terms = out.float() * d_out
            of_result = [terms.sum(features)[None], terms.abs_().sum(features)[None] * noise]
        else:
            of_result = [torch.zeros_like(stats[:2])]
        sums = [stats.new_zeros(tensors[n].shape) for n in positions]
        add(tensors, summary, d_out, torch.cat([stats, d_stats, *of_result]), sums)
        return [total.to(operand.dtype) for total, operand in zip(sums, wanted)]

    return run


class Lowering(Protocol):
    def attention(self, site: Site, geometry: Geometry) -> AttentionKernel: ...

    def summary(self, summary: Summary, geometry: Geometry) -> SummaryKernel: ...

    def update(self, update: Update, geometry: Geometry) -> UpdateKernel: ...

    def gradients(
        self, site: Site, geometry: Geometry, wanted: tuple[Operand, ...]
    ) -> GradientKernel: ...

    def recurrence(self, inputs: Sequences, mode: Mode, results: Results) -> None:
        """Fills the results. Every tensor is contiguous."""

    def source(self, program: Site | Summary | Update, geometry: Geometry) -> str:
        """The generated code, for dumps."""


class Unavailable(Exception):
    """A lowering cannot run here. The message tells the user what to do about it."""
