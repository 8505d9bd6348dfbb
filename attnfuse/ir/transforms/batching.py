"""`vmap` of a site: one more batch axis."""

from collections.abc import Collection
from dataclasses import replace

from attnfuse.ir.build import axis, load, param
from attnfuse.ir.expr import Expr, Operand
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Layout, Site
from attnfuse.ir.traversal import rewrite


def batched(site: Site, operands: Collection[Operand], position: int) -> Site:
    """These operands and the results get a first dimension, whose size is the int at `position`."""
    sample = axis(f"sample{position}", param(position))

    def with_sample(node: Expr) -> Expr | None:
        is_batched = node.op == Op.LOAD and node.value in operands
        return load(node.value, sample, *node.args) if is_batched else None

    def widened(layout: Layout) -> Layout:
        return Layout((sample.size, *layout.shape), (sample, *layout.index))

    site = site.map(lambda x: rewrite(x, with_sample))
    stats = site.stats and widened(site.stats)
    return replace(site, batch=(sample, *site.batch), out=widened(site.out), stats=stats)


def with_stats(site: Site) -> Site:
    kept = [n for n, index in enumerate(site.out.index) if site.feature not in index.axes]
    rows = Layout(*(tuple(part[n] for n in kept) for part in (site.out.shape, site.out.index)))
    return replace(site, stats=site.stats or rows)
