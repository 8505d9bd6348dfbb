"""How a site's work is shared between programs, for one geometry."""

import math
from collections.abc import Sequence
from typing import Any

from attnfuse.ir.integers import value_of
from attnfuse.kernels.lowering import Unavailable
from attnfuse.kernels.triton.descriptors import ALIGNMENT, descriptor
from attnfuse.kernels.triton.facts import NARROW, Facts
from attnfuse.kernels.triton.runtime import SlotFiller
from attnfuse.kernels.triton.site_code import Side, SiteCode
from attnfuse.kernels.triton.tuning import Tiles, padded


class Schedule:
    def __init__(self, code: SiteCode, facts: Facts) -> None:
        self._code, self._facts, self.device = code, facts, facts.geometry.device
        site, size = code.site, facts.geometry.size
        self.entries, self.rows, self.keys = (
            math.prod(map(size, axes)) for axes in (site.batch, site.rows, [site.key])
        )
        if max(self.entries, self.rows, self.keys) >= NARROW:
            raise Unavailable("an axis of this attention is too long for the Triton kernels")
        self.arguments = SlotFiller(code.module, facts)

    def tiling(self, own: Side, height: int) -> tuple[int, int, bool]:
        """The programs, the `tiles` of `traversal.own_tile`, and its P.PACKED."""
        count = -(-(self.rows if own == "by_row" else self.keys) // height)
        packed, geometry = self._code.packings[own], self._facts.geometry
        if packed is None or not self.entries or count <= 1:
            return self.entries * count, count, packed is not None
        sequences = geometry.size(self._code.site.batch[0])
        lanes = value_of(packed.total, geometry.ints)
        lanes *= math.prod(map(geometry.size, self._code.axes(own)[1:]))
        if lanes + sequences * height >= NARROW:
            return self.entries * count, count, False
        count = lanes // height + sequences
        return self.entries // sequences * count, count, True

    def tma_loads(self, own: Side) -> list[tuple[int, Any]]:
        """The position and the sizes of each tensor that TMA would fetch, if it can fetch both."""
        tensors = list(self._code.module.tensors)
        found = [
            (tensors.index(b.element.value), b.sizes(self._facts))
            for b in self._code.tma_loads[own]
        ]
        return found if all(sizes for _, sizes in found) else []


def are_aligned(loads: list[tuple[int, Any]], tensors: Sequence[Any]) -> bool:
    return bool(loads) and all(tensors[n].data_ptr() % ALIGNMENT == 0 for n, _ in loads)


def descriptors(loads: list[tuple[int, Any]], tensors: Sequence[Any], tiles: Tiles) -> list[Any]:
    """A kernel's two descriptors. Triton 3.6 takes none inside a tuple, and no None out of one."""
    if not tiles.tma:
        return [0, 0]
    return [descriptor(tensors[n], sizes, tiles.other, padded(sizes[0][-1])) for n, sizes in loads]
