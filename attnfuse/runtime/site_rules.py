"""Tangents and `vmap` of a site's call, as calls of the same ops."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse.ir import text
from attnfuse.ir.program import Site
from attnfuse.ir.transforms.batching import batched, with_stats
from attnfuse.ir.transforms.tangents import Tangents, tangents
from attnfuse.runtime import launch

# A derivative can triple a score's products. Past these, the tensors are varied one at a time.
_FEW_PRODUCTS = 4


class SiteCall(NamedTuple):
    program: str
    ints: list[int]

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        op = torch.ops.attnfuse.attention_with_stats
        return op(self.program, list(tensors), self.ints, None)

    @property
    def site(self) -> Site:
        return launch.parse(self.program, Site)


@lru_cache(maxsize=256)
def text_with_stats(program: str) -> str:
    return text.dumps(with_stats(launch.parse(program, Site)))


@lru_cache(maxsize=256)
def _tangents(program: str, varied: tuple[int, ...]) -> Tangents:
    site = launch.parse(program, Site)
    return tangents(site, tuple(site.operands[n] for n in varied))


def tangents_of(
    call: SiteCall, tensors: Sequence[Tensor], out: Tensor, stats: Tensor, given: Sequence[Any]
) -> tuple[Tensor, Tensor]:
    """Of the result and of the stats, from those of the tensors, which may be None."""
    site, varied = call.site, tuple(n for n, x in enumerate(given) if x is not None)
    found = _tangents(call.program, varied)
    parts = (*found.weighed, *found.of_result, *(part for each in found.stats for part in each))
    if len(varied) > 1 and any(len(part.products) > _FEW_PRODUCTS for part in parts):
        alone = ([x if n == one else None for n, x in enumerate(given)] for one in varied)
        d_outs, d_stats = zip(*(tangents_of(call, tensors, out, stats, each) for each in alone))
        return torch.stack(d_outs).sum(0), torch.stack(d_stats).sum(0)
    operands = [*tensors, *(given[n].to(tensors[n].dtype) for n in varied), stats]

    def run(part: Site) -> tuple[Tensor, Tensor]:
        return SiteCall(text.dumps(part), call.ints)(operands)

    def of_a_row(parts: list[Site]) -> Tensor:
        return sum((run(part)[1][1] for part in parts), torch.zeros_like(stats[0]))

    weighed = list(map(run, found.weighed))
    if found.has_one_total:
        mean = weighed[0][1][1]
        of_result, of_stats = -mean, [mean * stats[1]]
    else:
        of_result, of_stats = of_a_row(found.of_result), list(map(of_a_row, found.stats))
    features = [dim for dim, index in enumerate(site.out.index) if site.feature in index.axes]
    shape = [1 if dim in features else size for dim, size in enumerate(out.shape)]
    d_out = sum((part for part, _ in weighed), out * of_result.reshape(shape))
    return d_out.to(out.dtype), torch.stack([torch.zeros_like(stats[0]), *of_stats])


def vmapped(
    call: SiteCall, tensors: Sequence[Tensor], dims: Sequence[int | None], size: int
) -> tuple[SiteCall, list[Tensor]]:
    """Its result has the samples first, and its stats have them second."""
    site = call.site
    moved = [x if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, dims)]
    operands = {each for each, dim in zip(site.operands, dims) if dim is not None}
    return SiteCall(text.dumps(batched(site, operands, len(call.ints))), [*call.ints, size]), moved
