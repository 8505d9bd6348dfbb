"""What a lowering provides: for a program and a geometry, a function that runs it.

A site arrives with its scales moved (`ir/transforms/scales.py`). Preparing may be slow and is
cached. The function is the hot path, and may be called from several threads. It verifies the
program's checks before it writes anything. Any size may be zero.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from attnfuse.ir.expr import Operand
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
# (operands, summary, stats, d_out, delta, gradients). `d_out` is contiguous like the result and
# `delta` like `stats`. The gradients, one for each wanted operand, are contiguous
# float32 zeros to add to. A row whose sum is zero or NaN and whose result is zero adds nothing.
# A score's gradient is p * (weight * dp - delta[0]). For the key that *dominates* a row, the result
# is that key's own term, so the two cancel in eager but would leave rounding noise here. Its
# gradient is p * -delta[1], which is what remains without both. A key dominates if the row's sum
# is exactly one, its p is over a half, and its weight is not below DOMINANT_WEIGHT in size.
# A kernel whose sums have no set order says so by an attribute `uses_atomics`.
DOMINANT_WEIGHT = 2.0**-10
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
