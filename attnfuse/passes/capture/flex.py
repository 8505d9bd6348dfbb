"""`flex_attention`, spelled in products and a softmax, which the general rules then read."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from attnfuse.compat import dispatch, dynamo

_NO_BLOCKS = 2**30  # the block size of a call with no BlockMask


def is_call(node: fx.Node | None) -> bool:
    target: Any = node and node.target
    return dispatch.is_higher_order(target) and target.name() == "flex_attention"


def is_beyond_inductor(node: fx.Node | None) -> bool:
    """Whether it is a call on a CPU that trains or gives a log-sum-exp: Inductor has neither."""
    if node is None or not is_call(node):
        return False
    out, options = dynamo.example(node)[0], node.args[6]
    return out.is_cpu and (out.requires_grad or bool(options.get("OUTPUT_LOGSUMEXP")))  # type: ignore[union-attr]


def spelled(
    dtype: torch.dtype,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    score_inputs: tuple[Any, ...] = (),
    mask_inputs: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's log-sum-exp and maximum in base 2, as the operator gives them."""
    batch, heads, queries, keys = *query.shape[:3], key.shape[2]
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if key.shape[1] != heads:
        key, value = (
            x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)
            for x in (key, value)
        )
    exact = torch.promote_types(dtype, torch.float32)
    point = [torch.arange(size, device=query.device) for size in (batch, heads, queries, keys)]
    with torch.autocast(query.device.type, enabled=False):
        scores = query.to(exact) @ key.to(exact).mT * scale
        with dispatch.indexing_under_vmap():
            scores = _at_each_point(lambda *x: score_mod(*x, *score_inputs), 0)(scores, *point)
            visible = _at_each_point(lambda *x: block_mask[-1](*x, *mask_inputs))(*point)
        height, width = block_mask[-3:-1]
        if min(height, width) < _NO_BLOCKS:
            shape = (queries + height - 1) // height, (keys + width - 1) // width

            def listed(counts: Tensor, indices: Tensor) -> Tensor:
                return _table(counts, indices, *shape)[
                    :, :, point[2][:, None] // height, point[3] // width
                ]

            visible = visible & listed(*block_mask[2:4])
            if block_mask[4] is not None:  # `mask_mod` is not asked in a full block
                visible = visible | listed(*block_mask[4:6])
        scores = scores.to(exact).masked_fill(~visible, -math.inf)
        out = dispatch.safe_softmax(scores, -1).to(dtype) @ value
    return out, scores.logsumexp(-1) / math.log(2), scores.detach().amax(-1) / math.log(2)


def _at_each_point(function: Callable[..., Tensor], *leading: int) -> Callable[..., Tensor]:
    for dim in reversed(range(4)):
        function = torch.vmap(function, (*leading, *(0 if n == dim else None for n in range(4))))
    return function


def _table(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    """[batch, heads, row blocks, key blocks]: whether a row's list names the block."""
    counts, indices = counts[:, :, :rows], indices[:, :, :rows].long()
    is_listed = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
    places = torch.where(is_listed, indices.clamp(0, columns), columns)
    table = torch.zeros((*counts.shape, columns + 1), dtype=torch.bool, device=counts.device)
    return table.scatter(-1, places, True)
