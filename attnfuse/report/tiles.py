"""Which tiles of a site are skipped, worked out from the tensors of one call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse.ir import text
from attnfuse.ir.expr import ZERO
from attnfuse.ir.integers import value_of
from attnfuse.ir.program import KEY_TILE, SOME_MASKED, SOME_VISIBLE, SUMMARY_ROWS, Site, Summary
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.ir.traversal import substitute
from attnfuse.runtime import launch

SKIPPED, FULL, PARTIAL = range(3)


def tile_map(site: Site, tensors: Sequence[Tensor], ints: Sequence[int]) -> Tensor:
    """[row block, key tile], for the first head of the first batch entry."""
    seen, rows = visibility(site), site.rows[:1]
    visible = unmasked = (seen.first <= site.key) & (site.key < seen.stop)
    if seen.summary is not None:
        visible, unmasked = visible & seen.summary.visible, unmasked & seen.summary.unmasked
    first = dict.fromkeys((*site.batch, *site.rows[1:]), ZERO)
    conditions = (substitute(condition, first) for condition in (visible, unmasked))
    summary = Summary(site.operands, (), rows, site.key, *conditions)
    entries = launch.summarize(text.dumps(summary), tensors, ints, "reference")[0].cpu()
    count = value_of(rows[0].size, ints) if rows else 1
    rows_in_entry = -(-count // SUMMARY_ROWS)
    blocks = entries[: -(-count // rows_in_entry)].split(max(KEY_TILE // rows_in_entry, 1))
    visible_in, masked_in = (
        torch.stack([(block & bit).bool().any(0) for block in blocks])
        for bit in (SOME_VISIBLE, SOME_MASKED)
    )
    return torch.where(visible_in, torch.where(masked_in, PARTIAL, FULL), SKIPPED)
