"""Joining attention over disjoint sets of keys."""

import math

import torch
from torch import Tensor

from attnfuse.serving import fp8
from attnfuse.serving.checks import FLOATS, expect, invalid


def merge_attn_states(
    output: Tensor,  # [tokens, heads, d]; may be one of the parts
    prefix_output: Tensor,
    prefix_lse: Tensor,  # [heads, tokens]
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,  # later tokens have no prefix
    output_scale: Tensor | None = None,  # for an output in fp8
) -> None:
    """Weigh each part by its share of the softmax's denominator.

    A part with no key has a log-sum-exp of -inf, or FlashAttention-2's +inf, and counts for
    nothing whatever its output holds.
    """
    expect("output", output, (None, None, None), FLOATS if output_scale is None else fp8.FP8)
    if output_scale is not None:
        fp8.check_output_scale(output_scale, output.device)
    if prefill_tokens_with_context is not None and prefill_tokens_with_context < 0:
        raise invalid("prefill_tokens_with_context", "cannot be negative")
    for name, part in (("prefix_output", prefix_output), ("suffix_output", suffix_output)):
        expect(name, part, output.shape, FLOATS, output.device)
    sums = {"prefix_lse": prefix_lse, "suffix_lse": suffix_lse, "output_lse": output_lse}
    for name, lse in sums.items():
        if lse is not None:
            expect(name, lse, (output.shape[1], output.shape[0]), FLOATS, output.device)

    first, second = (x.float().masked_fill(x.isinf(), -math.inf) for x in (prefix_lse, suffix_lse))
    if prefill_tokens_with_context is not None:
        token = torch.arange(output.shape[0], device=output.device)
        first = first.masked_fill(token >= prefill_tokens_with_context, -math.inf)
    top = torch.maximum(first, second).detach()
    empty = top == -math.inf
    shift = top.masked_fill(empty, 0.0)
    first, second = (first - shift).exp(), (second - shift).exp()
    total = (first + second).masked_fill(empty, 1.0)
    merged = _share(prefix_output, first / total) + _share(suffix_output, second / total)
    if output_scale is not None:
        merged = fp8.quantize(merged, output_scale.reshape(()), output.dtype)
    output.copy_(merged)
    if output_lse is not None:
        output_lse.copy_(top + total.log())


def _share(part: Tensor, weight: Tensor) -> Tensor:
    weight = weight.T[..., None]
    return part.float().masked_fill(weight == 0, 0.0) * weight
