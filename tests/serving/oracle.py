"""Dense attention in ordinary PyTorch, one sequence at a time, and ragged batches to feed it."""

import itertools
import math
from dataclasses import dataclass

import torch

from attnfuse import serving
from tests.kernels.programs import assert_accurate

F32, BF16, F16, F64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
MIXED = ((5, 5), (1, 70), (0, 3), (19, 41))  # prefill, decode, idle, chunked prefill

_names = itertools.count()


def fresh_name():
    return f"tests.layers.{next(_names)}"


def ints(numbers):
    return torch.tensor(list(numbers), dtype=torch.int32)


def cumulative(numbers):
    return ints([0, *itertools.accumulate(numbers)])


def to(device, value):
    if isinstance(value, dict):
        return {name: to(device, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(to(device, item) for item in value)
    return value.to(device) if isinstance(value, torch.Tensor) else value


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def quantized(x, scale, dtype):
    top = torch.finfo(dtype).max
    return (x.float() / scale).clamp(-top, top).to(dtype)


def dense(
    q,  # [queries, heads, d]
    k,  # [keys, kv_heads, d]
    v,
    causal=False,
    window_size=(-1, -1),
    softmax_scale=None,
    softcap=0.0,
    alibi_slopes=None,
    alibi_sqrt=False,
    s_aux=None,
    keep=None,  # a function of positions [queries, 1] and keys [keys]
    bias=None,
    factor=1.0,
):
    """The output and the log-sum-exp, in the dtype of q as eager code would compute them."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scale = q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("ihd,jhd->hij", q, k) * scale
    scores = scores.to(torch.promote_types(q.dtype, F32))
    p, j = torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        distance = (p - j).abs().to(scores.dtype)
        scores = scores - alibi_slopes[:, None, None] * (
            distance.sqrt() if alibi_sqrt else distance
        )
    if bias is not None:
        scores = scores + bias
    left, right = (math.inf if side == -1 else side for side in window_size)
    seen = (p - j <= left) & (j - p <= (0 if causal else right))
    scores = scores.masked_fill(~(seen if keep is None else seen & keep(p, j)), -math.inf)
    sink = torch.full((q.shape[1],), -math.inf) if s_aux is None else s_aux
    logits = torch.cat([scores, sink[:, None, None].expand(-1, len(q), 1).to(scores.dtype)], 2)
    empty = (logits == -math.inf).all(2, keepdim=True)
    logits = logits.masked_fill(empty, 0.0)
    weights = logits.softmax(2).masked_fill(empty, 0.0)[..., :-1] * factor
    lse = logits.logsumexp(2).masked_fill(empty[..., 0], -math.inf)
    return torch.einsum("hij,jhd->ihd", weights.to(q.dtype), v), lse


def rotated(x, cos, sin, neox):
    """By complex multiplication. x is [tokens, heads, d], and the angles [tokens, pairs]."""
    n = cos.shape[1]
    real, imaginary = (
        (slice(n), slice(n, 2 * n)) if neox else (slice(0, 2 * n, 2), slice(1, 2 * n, 2))
    )
    result = x.double().clone()
    z = torch.complex(result[..., real], result[..., imaginary])
    z = z * torch.complex(cos.double(), sin.double())[:, None]
    result[..., real], result[..., imaginary] = z.real, z.imag
    return result


@dataclass
class Batch:
    """(queries, keys) for each sequence, over shuffled pages. What no sequence owns is NaN."""

    lengths: tuple = MIXED
    heads: int = 4
    kv_heads: int = 2
    size: int = 16
    page: int = 16
    dtype: torch.dtype = F32
    value_size: int | None = None

    def __post_init__(self):
        self.qs, self.ks, self.vs = [], [], []
        for queries, keys in self.lengths:  # a sequence's contents depend on its lengths alone
            random = torch.Generator().manual_seed(queries + 1000 * keys)
            for parts, *shape in (
                (self.qs, queries, self.heads, self.size),
                (self.ks, keys, self.kv_heads, self.size),
                (self.vs, keys, self.kv_heads, self.value_size or self.size),
            ):
                parts.append(torch.randn(shape, generator=random).to(self.dtype))
        queries, keys = zip(*self.lengths)
        self.q, self.max_q, self.max_k = torch.cat(self.qs), max(queries), max(keys)
        self.cu_q, self.cu_k, self.used = cumulative(queries), cumulative(keys), ints(keys)
        width = -(-self.max_k // self.page) + 1
        self.pages = len(keys) * width
        self.table = torch.randperm(self.pages).view(-1, width).int()
        for row, count in zip(self.table, keys):
            row[-(-count // self.page) :] = -7

    def slots(self, n):
        j = torch.arange(self.lengths[n][1])
        return self.table[n, j // self.page].long() * self.page + j % self.page

    def pool(self, parts, with_new=True):
        flat = torch.full((self.pages * self.page, *parts[0].shape[1:]), math.nan)
        for n, (queries, keys) in enumerate(self.lengths):
            count = keys if with_new else keys - queries
            flat[self.slots(n)[:count]] = parts[n][:count].float()
        return flat.unflatten(0, (self.pages, self.page)).to(parts[0].dtype)

    def new(self, parts):
        """This step's tokens."""
        return torch.cat([x[keys - queries :] for x, (queries, keys) in zip(parts, self.lengths)])

    def new_slots(self):
        return self.new([self.slots(n) for n in range(len(self.lengths))])

    def paged(self):
        return {
            "q": self.q,
            "k": self.pool(self.ks),
            "v": self.pool(self.vs),
            "cu_seqlens_q": self.cu_q,
            "max_seqlen_q": self.max_q,
            "max_seqlen_k": self.max_k,
            "seqused_k": self.used,
            "block_table": self.table,
        }

    def packed(self):
        k, v = torch.cat(self.ks), torch.cat(self.vs)
        return self.q, k, v, self.cu_q, self.cu_k, self.max_q, self.max_k

    def metadata(self, device="cpu", **more):
        fields = self.cu_q, self.used, self.table, self.max_q, self.max_k, self.new_slots()
        return serving.AttentionMetadata(*to(device, fields), **to(device, more))

    def expected(self, dtype=F64, each=lambda n: {}, **options):
        parts = [
            dense(*(x.to(dtype) for x in inputs), **options, **each(n))
            for n, inputs in enumerate(zip(self.qs, self.ks, self.vs))
        ]
        return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts], 1)

    def check(self, out, lse=None, **options):
        exact, eager = self.expected(**options), self.expected(self.dtype, **options)
        assert out.dtype == self.dtype
        assert_accurate(out.cpu(), exact[0], eager[0])
        if lse is not None:
            assert lse.dtype == F32
            torch.testing.assert_close(lse.cpu(), exact[1].float())

    def store_as(self, dtype, k_scale, v_scale):
        """Round K and V to fp8. Returns their stored forms, and keeps what those stand for."""
        scales = [torch.as_tensor(scale).view(-1, 1) for scale in (k_scale, v_scale)]
        stored = [[quantized(x, s, dtype) for x in xs] for xs, s in zip((self.ks, self.vs), scales)]
        self.ks, self.vs = ([x.double() * s for x in xs] for xs, s in zip(stored, scales))
        return stored
