"""Kinds of attention, each written once for every contender."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


@dataclass(frozen=True)
class Variant:
    """`keep(b, i, j)` and `bias(h, i, j)` take tensors of indices, as FlexAttention's do."""

    keep: Callable[..., Tensor] | None = None
    bias: Callable[..., Tensor] | None = None
    cap: float | None = None
    is_causal: bool = False  # and nothing else
    per_batch: bool = False
    # Differential attention: heads come in pairs, and this much of the second is subtracted.
    subtract: float | None = None

    def plain(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        b, h, i, j = _indices(q, k)
        scores = self._capped(q @ k.mT * q.shape[-1] ** -0.5)
        if self.bias is not None:
            scores = scores + self.bias(h, i, j).to(scores.dtype)
        if self.keep is not None:
            scores = scores.masked_fill(~self.keep(b, i, j), -torch.inf)
        weights = scores.softmax(-1)
        return weights @ v if self.subtract is None else self._combined(weights) @ v

    def sdpa(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.cap is not None:
            raise NotImplementedError("SDPA has no soft cap")
        b, h, i, j = _indices(q, k)
        mask = None if self.keep is None or self.is_causal else self.keep(b, i, j)
        if self.bias is not None:
            bias = self.bias(h, i, j).to(q.dtype)
            mask = bias if mask is None else torch.where(mask, bias, -torch.inf)
        out = F.scaled_dot_product_attention(q, k, self._paired(v), mask, is_causal=self.is_causal)
        return self._combined(out)

    def on_backend(self, backend: SDPBackend) -> Callable[..., Tensor]:
        def run(*args: Tensor) -> Tensor:
            with sdpa_kernel(backend):
                return self.sdpa(*args)

        return run

    def flex(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return self._capped(score) + (0 if self.bias is None else self.bias(h, i, j))

        mask, keep = None, self.keep
        if keep is not None:
            sizes = (q.shape[0] if self.per_batch else None, None, q.shape[2], k.shape[2])
            mask = create_block_mask(lambda b, h, i, j: keep(b, i, j), *sizes, device=q.device)
        out: Any = flex_attention(q, k, self._paired(v), score_mod, mask)
        return self._combined(out)

    def flops(self, q: Tensor, k: Tensor) -> float:
        b, _, i, j = _indices(q, k)
        share = 1.0 if self.keep is None else self.keep(b, i, j).mean(dtype=torch.float32).item()
        return 4 * q.numel() * k.shape[2] * share

    def _capped(self, scores: Tensor) -> Tensor:
        return scores if self.cap is None else (scores / self.cap).tanh() * self.cap

    def _paired(self, v: Tensor) -> Tensor:
        return v if self.subtract is None else v.repeat_interleave(2, dim=1)

    def _combined(self, x: Tensor) -> Tensor:
        return x if self.subtract is None else x[:, 0::2] - self.subtract * x[:, 1::2]


def _indices(q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
    b, h, i, j = (torch.arange(n, device=q.device) for n in (*q.shape[:3], k.shape[2]))
    return b[:, None, None, None], h[None, :, None, None], i[:, None], j


def _causal(b: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def make(name: str, batch: int, heads: int, length: int) -> Variant:
    slopes = 2.0 ** (-8 * torch.arange(1, heads + 1) / heads)
    document = torch.arange(length) * 7 // length
    if name == "Evoformer":  # each row of an alignment has its padding, and all share a pair bias
        pair, present = torch.randn(heads, length, length), torch.rand(batch, length) > 0.1
        whole = lambda h, i, j: pair[None] if j.ndim else pair[h, i, j]  # noqa: E731
        return Variant(lambda b, i, j: present[b, j], whole, per_batch=True)
    decay = F.logsigmoid(torch.randn(heads, length) + 3).cumsum(-1)
    return {
        "plain": Variant(),
        "causal": Variant(_causal, is_causal=True),
        "window": Variant(lambda b, i, j: (j <= i) & (i - j < 256)),
        "ALiBi": Variant(_causal, lambda h, i, j: slopes[h] * (j - i)),
        "gentle slopes": Variant(_causal, lambda h, i, j: slopes[h] / 100 * (j - i)),
        "-10,000 added": Variant(bias=lambda h, i, j: (j > i) * -1e4),
        "forget gates": Variant(_causal, lambda h, i, j: decay[h, i] - decay[h, j]),
        "soft cap": Variant(_causal, cap=30.0),
        "documents": Variant(lambda b, i, j: (j <= i) & (document[i] == document[j])),
        "differential": Variant(_causal, is_causal=True, subtract=0.4),
    }[name]
