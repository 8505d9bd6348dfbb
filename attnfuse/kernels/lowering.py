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
    d_total: Tensor | None  # the gradient of stats[1]


# (operands, summary, seeds) -> a new contiguous gradient for each wanted operand, in its dtype.
# A row whose sum is zero or NaN and whose result is zero adds nothing.
# Each row has delta[1] = -d_total * total, and delta[0] = d_out . out + delta[1].
# A score's gradient is p * (weight * dp - delta[0]). In a row whose sum is exactly one, the result
# is mostly one key's own term. The two cancel in eager, but would leave rounding noise here, of at
# most delta[2] = sum(abs(d_out * out)) * relative_noise(site). So in such a row, where
# weight * dp - d_out . out is within that, the gradient is p * -delta[1].
# Without a softmax delta[0] is -d_total, and a score's gradient is weight * dp - delta[0].
# A kernel whose sums have no set order says so by an attribute `uses_atomics`.
GradientKernel = Callable[[Tensors, Tensor | None, Seeds], list[Tensor]]
# (operands, summary, stats, d_out, delta, gradients): it adds to gradients that are float32 zeros.
AddingKernel = Callable[[Tensors, Tensor | None, Tensor, Tensor, Tensor, Tensors], None]


def relative_noise(site: Site) -> float:
    """A kernel may round the weights to the precision of the values or of the result."""
    halves = [h for h in ROUNDING_TO if site.dtype == h or exact_in(site.value, h)]
    return max([2.0**-19, *(2 * torch.finfo(half).eps for half in halves)])


def with_deltas(site: Site, wanted: tuple[Operand, ...], add: AddingKernel) -> GradientKernel:
    """For a lowering that leaves the deltas and the casts to PyTorch."""
    assert site.stats is not None
    index, positions = site.out.index, [site.operands.index(operand) for operand in wanted]
    features = [dim for dim, entry in enumerate(index) if site.feature in entry.axes]
    if not features or tuple(x for x in index if site.feature not in x.axes) != site.stats.index:
        raise ProgramError("attnfuse: for gradients, stats must be the result less its features")
    noise = relative_noise(site)

    def run(tensors: Tensors, summary: Tensor | None, seeds: Seeds) -> list[Tensor]:
        out, stats, d_out, d_total = seeds
        of_total = torch.zeros_like(stats[1]) if d_total is None else -d_total
        if site.softmax:
            of_total = of_total if d_total is None else of_total * stats[1]
            terms = out.float() * d_out
            of_result = terms.sum(features)
            delta = torch.stack(
                [of_result + of_total, of_total, terms.abs_().sum(features) * noise]
            )
        else:
            delta = torch.stack([of_total] * 3)
        sums = [stats.new_zeros(tensors[n].shape) for n in positions]
        add(tensors, summary, stats, d_out, delta, sums)
        return [total.to(operand.dtype) for total, operand in zip(sums, wanted)]

    return run


class Lowering(Protocol):
    def attention(self, site: Site, geometry: Geometry) -> AttentionKernel: ...

    def summary(self, summary: Summary, geometry: Geometry) -> SummaryKernel: ...

    def update(self, update: Update, geometry: Geometry) -> UpdateKernel: ...

    def gradients(
        self, site: Site, geometry: Geometry, wanted: tuple[Operand, ...]
    ) -> GradientKernel: ...

    def source(self, program: Site | Summary | Update, geometry: Geometry) -> str:
        """The generated code, for dumps."""


class Unavailable(Exception):
    """A lowering cannot run here. The message tells the user what to do about it."""
