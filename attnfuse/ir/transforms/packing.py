"""Recognising sequences that lie end to end, as `cu_seqlens` describes them."""

from dataclasses import dataclass
from functools import lru_cache

from attnfuse.ir.expr import ZERO, Expr
from attnfuse.ir.integers import is_size
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site
from attnfuse.ir.traversal import find, substitute


@dataclass(frozen=True)
class Packing:
    """Once the site's checks hold, no count is negative and every token lies in [0, total). So no
    two sequences share a token, and their counts add up to at most `total`."""

    token: Expr  # checked(start + axis, total)
    before: Expr  # of the first batch axis: the tokens of the earlier sequences

    @property
    def total(self) -> Expr:
        return self.token.args[1]


@lru_cache(maxsize=1024)
def packing(site: Site, axis: Expr) -> Packing | None:
    """Of the first row axis or the key axis, if its count is checked(start[b + 1] - start[b])."""
    count = site.key_count if axis is site.key else site.query_count
    if count is None or count.op != Op.CHECKED or count.args[0].op != Op.SUB or not site.batch:
        return None
    sequence, (end, start) = site.batch[0], count.args[0].args
    if start.axes != {sequence} or substitute(start, {sequence: sequence + 1}) is not end:
        return None
    if count.args[1] is not axis.size + 1:  # or the count could be clamped to the axis
        return None
    for token in find(Op.CHECKED, *site.expressions):
        if token.args[0] is start + axis and is_size(token.args[1]):
            return Packing(token, start - substitute(start, {sequence: ZERO}))
    return None
