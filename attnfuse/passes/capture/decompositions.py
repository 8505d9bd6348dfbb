"""Operators that the trace spells in simpler ones. A rule declines by returning NotImplemented."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _options(like: Tensor, given: dict[str, Any]) -> dict[str, Any]:
    return {"dtype": given.get("dtype") or like.dtype, "device": given.get("device") or like.device}


def _like(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A tensor that lends only its shape must not count as read."""

    def rule(like: Tensor, *fill: Any, **given: Any) -> Tensor:
        if not like.is_contiguous() or given.get("memory_format") == torch.channels_last:
            return NotImplemented
        return make(like.shape, *fill, **_options(like, given))

    return rule


def _new(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda like, *args, **given: make(*args, **_options(like, given))


def _matrix_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.mm(matrix, vector[:, None])[:, 0]


def _distances(x: Tensor, y: Tensor) -> Tensor:
    """`cdist`, where eager uses a product too. Its gradient is zero at a distance of zero."""
    squares = x.square().sum(-1)[..., None] + y.square().sum(-1)[..., None, :] - x @ y.mT * 2
    return squares.masked_fill(squares <= 0, 1).sqrt().masked_fill(squares <= 0, 0)


def _norm(
    x: Tensor, order: Any = 2, dim: Any = None, keepdim: bool = False, **given: Any
) -> Tensor:
    """As in `F.normalize(weights, p=1)`."""
    if order != 1 or given or not x.is_floating_point():
        return NotImplemented
    return x.abs().sum(dim, keepdim)


def _likelihood_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Any
) -> tuple[Tensor, Tensor]:
    """`nll_loss`, and the sum of its targets' weights. `reduction` is none, mean or sum."""
    if x.ndim < 2:
        return NotImplemented
    counts = target != ignored
    target = torch.where(counts, target, 0).long()
    loss, total = -x.gather(1, target.unsqueeze(1)).squeeze(1), counts.sum()
    if weight is not None:
        weights = weight.index_select(0, target.flatten()).view(target.shape)
        loss, total = loss * weights, torch.where(counts, weights, 0).sum()
    loss = torch.where(counts, loss, 0)
    if reduction == 0:
        return loss, x.new_zeros(())
    loss = loss.sum(dtype=torch.promote_types(x.dtype, torch.float32))
    return (loss / total if reduction == 1 else loss).to(x.dtype), total.to(x.dtype)


def _pointwise_loss(op: Any, position: int) -> Callable[..., Tensor]:
    """Its argument at `position` is the reduction: none, mean or sum."""

    def rule(*args: Any) -> Tensor:
        given = [*args, *[None] * (position - len(args))]
        reduction = args[position] if len(args) > position else 1
        if reduction == 0:
            return NotImplemented
        each = op(*given[:position], 0, *given[position + 1 :])
        return each.mean() if reduction == 1 else each.sum()

    return rule


def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    if x.ndim != 2 or wrap:
        return x.fill_diagonal_(fill_value, wrap)
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return x.masked_fill_(rows[:, None] == columns, fill_value)


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The inference path of nn.MultiheadAttention. Its mask hides wherever it is not zero."""
    projections = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    q, k, v = (F.linear(*p).unflatten(-1, (heads, -1)).transpose(1, 2) for p in projections)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        per_key = mask_type == 1 and mask.ndim == 2
        scores = scores.masked_fill((mask[:, None, None] if per_key else mask).bool(), -torch.inf)
    weights = scores.softmax(-1)
    out = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return out, query.new_empty(0)
    return out, weights.mean(1) if average_weights else weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """The inference path of nn.TransformerEncoderLayer."""
    projections, (gelu, norm_first, eps) = rest[:4], rest[4:7]
    first_norm, second_norm, up, down = (rest[n : n + 2] for n in range(7, 15, 2))
    mask, mask_type = (*rest[15:], None, None)[:2]  # the dispatcher drops trailing defaults

    def attend(h: Tensor) -> Tensor:
        options: Any = {"mask": mask, "need_weights": False, "mask_type": mask_type}
        return _multi_head_attention(h, h, h, width, heads, *projections, **options)[0]  # type: ignore[misc]

    def feed_forward(h: Tensor) -> Tensor:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(h, *up)), *down)

    for block, (gain, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, bias, eps)
    return x


_FACTORIES: dict[str, Callable[..., Tensor]] = {
    "zeros": torch.zeros,
    "ones": torch.ones,
    "full": torch.full,
    "empty": torch.empty,
}
_POINTWISE_LOSSES = {
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss"), 2),
    "binary_cross_entropy": 3,
    "binary_cross_entropy_with_logits": 4,
}
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **{n: _pointwise_loss(getattr(torch.ops.aten, n), at) for n, at in _POINTWISE_LOSSES.items()},
    "diagonal_copy": lambda x, *where: x.diagonal(*where).contiguous().clone(),
    **{f"{name}_like": _like(make) for name, make in _FACTORIES.items()},
    **{f"new_{name}": _new(make) for name, make in _FACTORIES.items()},
    "stack": lambda tensors, dim=0: torch.cat([x.unsqueeze(dim) for x in tensors], dim),
    "_euclidean_dist": _distances,
    "linalg_vector_norm": _norm,
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _likelihood_loss),
    "mv": _matrix_vector,
    "dot": lambda left, right: _matrix_vector(left[None], right)[0],
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
# Methods that PyTorch takes apart before the trace can see them.
METHODS = {"fill_diagonal_": _fill_diagonal}
