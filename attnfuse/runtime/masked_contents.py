"""Keeping what masked keys hold out of a result, as FlexAttention does for unlisted blocks.

A kernel multiplies whole tiles, and a weight of zero times NaN is NaN. That is rare, so the usual
kernel runs first. If its result is not finite, one that reads such numbers as zero runs next.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir.build import dot
from attnfuse.ir.expr import ONE, Expr, apply, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site
from attnfuse.ir.traversal import substitute
from attnfuse.kernels.lowering import AttentionKernel, GradientKernel, Seeds, Tensors


def forward(site: Site, usual: AttentionKernel, make: Callable[[Site], Any]) -> AttentionKernel:
    """The mask already clears a masked key's score, so only the values matter."""
    cleaned = replace(site, value=_cleaned(site.value))
    flags = where(_is_finite(site.value), 0.0, 1.0)
    counting = replace(site, value=flags, weight=ONE, dtype=torch.float32)
    kernel = cache(make)

    def run(tensors: Tensors, summary: Tensor | None, out: Tensor, stats: Tensor | None) -> None:
        usual(tensors, summary, out, stats)
        if _are_finite([out]):
            return
        clean, spoilt = torch.empty_like(out), torch.empty_like(out, dtype=torch.float32)
        kernel(cleaned)(tensors, summary, clean, stats)
        kernel(counting)(tensors, summary, spoilt, stats)
        torch.where(spoilt == 0, clean, out, out=out)  # a value that is seen still counts

    return run


def backward(site: Site, usual: GradientKernel, make: Callable[[Site], Any]) -> GradientKernel:
    """Each score is the true one, and its gradient goes through the cleaned keys."""

    def carried(product: Expr) -> Expr:
        feature, query, key = product.args
        true = dot(feature, apply(Op.DETACH, query), apply(Op.DETACH, key))
        carrier = dot(feature, query, _cleaned(key))
        return apply(Op.DETACH, true) + (carrier - apply(Op.DETACH, carrier))

    score = substitute(site.score, {product: carried(product) for product in site.products})
    kernel = cache(lambda: make(replace(site, score=score, value=_cleaned(site.value))))

    def run(tensors: Tensors, summary: Tensor | None, seeds: Seeds) -> list[Tensor]:
        found = usual(tensors, summary, seeds)
        return found if _are_finite(found) else kernel()(tensors, summary, seeds)

    return run


def _is_finite(x: Expr) -> Expr:
    return apply(Op.ABS, x) < math.inf


def _cleaned(x: Expr) -> Expr:
    return where(_is_finite(x), x, 0.0)


def _are_finite(tensors: Sequence[Tensor]) -> bool:
    """A CUDA graph cannot branch on a tensor's contents, so it runs all the kernels."""
    if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return all(math.isfinite(tensor.sum(dtype=torch.float32)) for tensor in tensors)
