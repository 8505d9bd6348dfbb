"""What a lowering provides: for a program and a geometry, a function that runs it.

Preparing may be slow and is cached. The function is the hot path, and may be called from several
threads. It verifies `program.checks` before it writes anything. Any size may be zero.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from attnfuse.ir.expr import Operand
from attnfuse.ir.program import Site, Summary, Update
from attnfuse.kernels.geometry import Geometry

Tensors = Sequence[Tensor]

# (operands, summary, out, stats). The results are contiguous, and `stats` is None unless the
# site has them. Without the summary that `visibility(site)` describes, no tile counts as open.
AttentionKernel = Callable[[Tensors, Tensor | None, Tensor, Tensor | None], None]
# (operands, result)
SummaryKernel = Callable[[Tensors, Tensor], None]
# (operands)
UpdateKernel = Callable[[Tensors], None]
# (operands, summary, stats, d_out, delta, gradients). `d_out` is contiguous like the result and
# `delta` like one half of `stats`. The gradients, one for each wanted operand, are contiguous
# float32 zeros to add to. A row whose sum is zero or NaN and whose result is zero adds nothing.
# A score's gradient is p * (weight * dp - delta). Where a row's sum is exactly one, the two terms
# cancel in eager but would leave rounding noise here, so both are left out: `delta` comes without
# its share, and the kernel drops `weight * dp`.
GradientKernel = Callable[[Tensors, Tensor | None, Tensor, Tensor, Tensor, Tensors], None]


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
