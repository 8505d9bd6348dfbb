"""Programs built by hand, each beside the same computation in ordinary dense PyTorch.

The dense function is run in float64 as the oracle, and in the tensors' own dtype to learn what
error eager makes.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from attnfuse.ir import text
from attnfuse.ir.build import axis, convert, dot, load, param
from attnfuse.ir.expr import Operand, apply, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Layout, Site
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.runtime import ops

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
MINIMUM = torch.finfo(F32).min

B, H, G, L, S = map(param, range(5))
b, h, g, i, j = axis("b", B), axis("h", H), axis("g", G), axis("i", L), axis("j", S)
head, position = h * G + g, i + (S - L)  # the queries are the last of the keys


@dataclass
class Case:
    site: Site
    tensors: dict[str, torch.Tensor]
    ints: list[int]
    dense: Callable[..., torch.Tensor]  # takes the tensors by name

    def arguments(self, device, summarised=True):
        """What the attention ops take."""
        tensors = [move(tensor, device) for tensor in self.tensors.values()]
        program, summary = visibility(self.site).summary, None
        if summarised and program is not None:
            summary = ops.mask_summary(text.dumps(program), tensors, self.ints)
        return text.dumps(self.site), tensors, self.ints, summary

    def run(self, device, summarised=True):
        return ops.attention_with_stats(*self.arguments(device, summarised))[0].cpu()

    def doubled(self):
        return {n: t.double() if t.is_floating_point() else t for n, t in self.tensors.items()}

    def check(self, device, summarised=True):
        result = self.run(device, summarised)
        assert result.dtype == self.site.dtype
        assert_accurate(result, self.dense(**self.doubled()), self.dense(**self.tensors))

    def changed(self, **fields):
        return dataclasses.replace(self, site=dataclasses.replace(self.site, **fields))


def move(tensor, device):
    """A copy with the same strides, gaps and overlaps included."""
    storage = tensor.untyped_storage().clone().to(device=device)
    moved = torch.empty(0, dtype=tensor.dtype, device=device)
    return moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def assert_accurate(result, exact, eager, what="the result", terms=1.0):
    """At most twice eager's error, plus the last rounding, which eager may escape by luck.

    `terms` is the size of the float32 numbers that were summed, which may have cancelled.
    """
    assert result.shape == exact.shape
    assert torch.equal(result.isnan(), exact.isnan()), f"{what} has NaNs in other places"
    if exact.numel():
        error, own = ((x.double() - exact).nan_to_num(0.0).abs().max() for x in (result, eager))
        size = exact.nan_to_num(0.0).abs().max().item()
        rounding = torch.finfo(result.dtype).eps / 2 * size
        allowed = 2 * own + rounding + 4 * torch.finfo(F32).eps * max(size, terms)
        assert error <= allowed, f"{what} is off by {error:.3g}, and eager by {own:.3g}"


def operands(tensors):
    return {name: Operand(name, tensor.dtype) for name, tensor in tensors.items()}


def reader(tensors):
    known = operands(tensors)
    return lambda name, *index: load(known[name], *index)


@dataclass
class Shape:
    queries: int = 70
    keys: int = 150
    batch: int = 1
    heads: int = 1  # of K and V
    group: int = 2
    size: int = 16
    value_size: int | None = None
    dtype: torch.dtype = F32
    random: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def randn(self, *shape):
        return torch.randn(shape, generator=self.random).to(self.dtype)

    def chance(self, probability, *shape):
        return torch.rand(shape, generator=self.random) < probability

    @property
    def distance(self):
        """How far each key lies behind each query."""
        return torch.arange(self.keys - self.queries, self.keys)[:, None] - torch.arange(self.keys)


def softmax(scores):
    return scores.softmax(-1, dtype=torch.promote_types(scores.dtype, F32)).to(scores.dtype)


def attention(
    shape,
    score=lambda s, at: s,
    weights=lambda s, **_: softmax(s),
    extra=None,
    fields=lambda at: {},
    cache=None,
):
    """Grouped attention. `score` and `fields` extend the program, `weights` the dense version.

    `cache` is (tensors, key and value expressions, dense K and V), for another layout.
    """
    n, value_size = shape, shape.value_size or shape.size
    d, e = axis("d", n.size), axis("e", value_size)
    stored, address, gather = cache or (
        {
            "k": n.randn(n.batch, n.heads, n.keys, n.size),
            "v": n.randn(n.batch, n.heads, n.keys, value_size),
        },
        lambda at, name, x: at(name, b, h, j, x),
        lambda name, **tensors: tensors[name],
    )
    tensors = {"q": n.randn(n.batch, n.heads * n.group, n.queries, n.size), **stored}
    tensors |= extra or {}
    at, scale = reader(tensors), n.size**-0.5
    site = Site(
        tuple(operands(tensors).values()),
        batch=(b, h),
        rows=(i, g),
        key=j,
        feature=e,
        score=score(dot(d, at("q", b, head, i, d), address(at, "k", d)) * scale, at),
        value=address(at, "v", e),
        dtype=n.dtype,
        out=Layout((B, L, H * G, e.size), (b, i, head, e)),
        stats=Layout((B, L, H * G), (b, i, head)),
        **fields(at),
    )

    def dense(**given):
        q = given["q"]
        k, v = (gather(name, **given).to(q.dtype).repeat_interleave(n.group, 1) for name in "kv")
        return (weights(q @ k.mT * scale, **given) @ v).transpose(1, 2)

    return Case(site, tensors, [n.batch, n.heads, n.group, n.queries, n.keys], dense)


def causal(n, fill=-math.inf, **options):
    return attention(
        n,
        lambda s, at: where(j <= position, s, fill),
        lambda s, **_: softmax(s.masked_fill(n.distance < 0, fill)),
        **options,
    )


def window(n, width=40):
    return attention(
        n,
        lambda s, at: where((j <= position) & (position - j < width), s, -math.inf),
        lambda s, **_: softmax(s.masked_fill((n.distance < 0) | (n.distance >= width), -math.inf)),
    )


def alibi(n):
    return attention(
        n,
        lambda s, at: where(
            j <= position, s - at("slopes", head) * convert(position - j, "float"), -math.inf
        ),
        lambda s, slopes, **_: softmax(
            (s - slopes[:, None, None] * n.distance).masked_fill(n.distance < 0, -math.inf)
        ),
        {"slopes": n.randn(n.heads * n.group).abs() / 8},
    )


def soft_cap(n, cap=2.0):
    return attention(
        n,
        lambda s, at: where(j <= position, apply(Op.TANH, s / cap) * cap, -math.inf),
        lambda s, **_: softmax(((s / cap).tanh() * cap).masked_fill(n.distance < 0, -math.inf)),
    )


def documents(n):
    ids = (torch.arange(n.keys) + 7 * torch.arange(n.batch)[:, None]) // 100

    def weights(s, ids, **_):
        same = ids[:, None, n.keys - n.queries :, None] == ids[:, None, None, :]
        return softmax(s.masked_fill(~same | (n.distance < 0), -math.inf))

    def score(s, at):
        last = apply(Op.CHECKED, position, S)
        return where(
            apply(Op.EQ, at("ids", b, last), at("ids", b, j)) & (j <= position), s, -math.inf
        )

    return attention(n, score, weights, {"ids": ids})


def blocky_mask(n, empty_rows=False):
    """[batch, queries, keys], with a full tile, a hidden one and ragged ones."""
    mask = n.chance(0.7, n.batch, n.queries, n.keys)
    mask[..., :64], mask[..., 64:128] = True, False
    if empty_rows:
        mask[:, 1::9] = False
    return mask


def boolean_mask(n, fill=-math.inf, empty_rows=False, empty_is_zero=False):
    def weights(s, mask, **_):
        if not empty_is_zero:
            return softmax(s.masked_fill(~mask[:, None], fill))
        empty = ~mask[:, None].any(-1, keepdim=True)
        return softmax(s.masked_fill(~mask[:, None] & ~empty, fill)).masked_fill(empty, 0.0)

    return attention(
        n,
        lambda s, at: where(at("mask", b, i, j), s, fill),
        weights,
        {"mask": blocky_mask(n, empty_rows)},
        lambda at: {"empty_is_zero": empty_is_zero},
    )


def added_mask(n, fill=MINIMUM, empty_rows=False):
    mask = torch.where(blocky_mask(n, empty_rows), 0.0, fill)
    return attention(
        n,
        lambda s, at: s + at("mask", b, i, j),
        lambda s, mask, **_: softmax(s + mask[:, None]).to(s.dtype),
        {"mask": mask},
    )


def bias(n):
    """One bias for the whole batch."""
    return attention(
        n,
        lambda s, at: s + at("bias", head, i, j),
        lambda s, bias, **_: softmax(s + bias),
        {"bias": n.randn(n.heads * n.group, n.queries, n.keys)},
    )


def relative_table(n, reach=20):
    bucket = apply(Op.MIN, apply(Op.MAX, position - j, -reach), reach) + reach
    return attention(
        n,
        lambda s, at: s + at("table", bucket, head),
        lambda s, table, **_: softmax(
            s + table[n.distance.clamp(-reach, reach) + reach].permute(2, 0, 1)
        ),
        {"table": n.randn(2 * reach + 1, n.heads * n.group)},
    )


def sinks(n):
    def weights(s, sinks, **_):
        column = sinks[:, None, None].expand(*s.shape[:-1], 1)
        return softmax(torch.cat([s.masked_fill(n.distance < 0, -math.inf), column], -1))[..., :-1]

    return attention(
        n,
        lambda s, at: where(j <= position, s, -math.inf),
        weights,
        {"sinks": n.randn(n.heads * n.group) + 2},
        lambda at: {"sink": at("sinks", head)},
    )


def weighted(n):
    return attention(
        n,
        weights=lambda s, gate, **_: softmax(s) * gate[:, None, None],
        extra={"gate": n.randn(n.batch, n.keys)},
        fields=lambda at: {"weight": at("gate", b, j)},
    )


def uniform(seed, row, column):
    """The `random` primitive, in Python's integers."""

    def mix(x):
        x = (x ^ x >> 16) * 0x21F0AAAD % 2**32
        x = (x ^ x >> 15) * 0x735A2D97 % 2**32
        return x ^ x >> 15

    first = mix(mix((seed ^ row) % 2**32) ^ ((seed ^ row) >> 32) % 2**32)
    second = mix(first ^ (seed >> 16) % 2**32)
    return (mix(mix((first + column) % 2**32) ^ second) >> 8) / 2**24


def dropout(n, rate=0.25, seed=-0x1234_5678_9ABC_DEF0):
    rows = range(n.batch * n.heads * n.group * n.queries)
    draws = torch.tensor([[uniform(seed, row, key) for key in range(n.keys)] for row in rows])

    def fields(at):
        draw = apply(Op.RANDOM, at("seed"), (b * (H * G) + head) * L + i, j)
        return {"weight": where(draw < rate, 0.0, 1 / (1 - rate))}

    return attention(
        n,
        weights=lambda s, **_: softmax(s) * (draws >= rate).view(s.shape) / (1 - rate),
        extra={"seed": torch.tensor(seed)},
        fields=fields,
    )


def cleared_after_softmax(n, keep_one=False):
    """softmax(...).masked_fill(~mask, 0), which wipes the NaNs of an empty row."""
    mask = blocky_mask(n, empty_rows=True)
    kept = mask.clone()
    kept[:, 1, 100] = keep_one
    return attention(
        n,
        lambda s, at: where(at("mask", b, i, j), s, -math.inf),
        lambda s, mask, kept, **_: softmax(s.masked_fill(~mask[:, None], -math.inf)).masked_fill(
            ~kept[:, None], 0.0
        ),
        {"mask": mask, "kept": kept},
        lambda at: {
            "weight": convert(at("kept", b, i, j), "float"),
            "keeps_nan": at("kept", b, i, j),
        },
    )


def two_products(n, size=8):
    """MLA: a second, rotary product whose keys all the heads share."""
    r = axis("r", size)
    return attention(
        n,
        lambda s, at: s + dot(r, at("q_rope", b, head, i, r), at("k_rope", b, j, r)) * 0.25,
        lambda s, q_rope, k_rope, **_: softmax(s + q_rope @ k_rope[:, None].mT * 0.25),
        {
            "q_rope": n.randn(n.batch, n.heads * n.group, n.queries, size),
            "k_rope": n.randn(n.batch, n.keys, size),
        },
    )


def paged(n, page=16):
    each = -(-n.keys // page)
    pages = n.batch * each + 3
    table = torch.randperm(pages, generator=n.random)[:-3].view(n.batch, each).int()
    stored = {name: n.randn(pages, page, n.heads, n.size) for name in "kv"} | {"table": table}

    def address(at, name, x):
        return at(name, apply(Op.CHECKED, at("table", b, j // page), param(5)), j % page, h, x)

    def gather(name, table, **pools):
        return pools[name][table.long()].flatten(1, 2)[:, : n.keys].transpose(1, 2)

    case = causal(n, cache=(stored, address, gather))
    case.ints.append(pages)
    return case


def segments(n, old=100):
    """cat([past, new]), read in place."""
    stored = {
        name + part: n.randn(n.batch, n.heads, length, n.size)
        for name in "kv"
        for part, length in (("_past", old), ("_new", n.keys - old))
    }

    def address(at, name, x):
        past = at(name + "_past", b, h, apply(Op.MIN, j, old - 1), x)
        return where(j < old, past, at(name + "_new", b, h, apply(Op.MAX, j - old, 0), x))

    def gather(name, **parts):
        return torch.cat([parts[name + "_past"], parts[name + "_new"]], 2)

    return causal(n, cache=(stored, address, gather))


def split_head(n, chunk=8):
    """vLLM's key layout: [..., head size / chunk, keys, chunk]."""
    stored = {name: n.randn(n.batch, n.heads, n.size // chunk, n.keys, chunk) for name in "kv"}
    return causal(
        n,
        cache=(
            stored,
            lambda at, name, x: at(name, b, h, x // chunk, j, x % chunk),
            lambda name, **tensors: tensors[name].transpose(2, 3).flatten(3),
        ),
    )


def keys_innermost(case, names="kv"):
    """The same case with [..., features, keys] in memory, or pages of [heads, features, keys]."""
    for name in names:
        tensor = case.tensors[name]
        dim = 1 if "table" in case.tensors else 2
        case.tensors[name] = tensor.movedim(dim, -1).contiguous().movedim(-1, dim)
    return case


def fp8(n, dtype=E4M3):
    stored = {name: (n.randn(n.batch, n.heads, n.keys, n.size) * 4).to(dtype) for name in "kv"}
    stored |= {f"{name}_scale": n.randn(n.heads).float().abs() / 8 + 0.1 for name in "kv"}

    def gather(name, **tensors):
        scale = tensors[f"{name}_scale"]
        return tensors[name].to(scale.dtype) * scale[:, None, None]

    return causal(
        n,
        cache=(stored, lambda at, name, x: at(name, b, h, j, x) * at(f"{name}_scale", h), gather),
    )


def ragged(lengths, dtype=F32, invariant=False, page=16, group=2, size=16, spare=2):
    """A packed batch of (queries, keys) over shuffled pages. What no sequence owns is NaN or
    out of range. A sequence's contents depend on its lengths alone."""
    width = max(-(-keys // page) for _, keys in lengths) + 1
    pages, tokens = len(lengths) * width, sum(queries for queries, _ in lengths) + spare
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(1)).view(-1, width)
    tensors = {name: torch.full((pages, page, size), math.nan, dtype=dtype) for name in "kv"}
    tensors |= {
        "q": torch.full((tokens, group, size), math.nan, dtype=dtype),
        "table": torch.full((len(lengths), width), 10**6, dtype=torch.int32),
        "starts": torch.tensor([0] + [queries for queries, _ in lengths]).cumsum(0).int(),
        "filled": torch.tensor([keys for _, keys in lengths], dtype=torch.int32),
    }
    for entry, (queries, keys) in enumerate(lengths):
        n = Shape(dtype=dtype, random=torch.Generator().manual_seed(queries + 1000 * keys))
        tensors["q"][tensors["starts"][entry] :][:queries] = n.randn(queries, group, size)
        used, slots = -(-keys // page), torch.arange(keys)
        tensors["table"][entry, :used] = order[entry, :used]
        for name in "kv":
            tensors[name][order[entry, slots // page], slots % page] = n.randn(keys, size)

    at, d, e = reader(tensors), axis("d", size), axis("e", size)
    count, filled = at("starts", b + 1) - at("starts", b), at("filled", b)
    token = apply(Op.CHECKED, at("starts", b) + i, param(5))
    slot = apply(Op.CHECKED, at("table", b, j // page), param(6)), j % page
    product = dot(d, at("q", token, g, d), at("k", *slot, d))
    site = Site(
        tuple(operands(tensors).values()),
        batch=(b,),
        rows=(i, g),
        key=j,
        feature=e,
        score=where(j <= i + (filled - count), product * size**-0.5, -math.inf),
        value=at("v", *slot, e),
        dtype=dtype,
        out=Layout((param(5), G, e.size), (token, g, e)),
        stats=Layout((param(5), G), (token, g)),
        empty_is_zero=True,
        query_count=count,
        key_count=filled,
        invariant=invariant,
    )

    def dense(q, k, v, table, starts, **_):
        parts = []
        for entry, (queries, keys) in enumerate(lengths):
            owned = table[entry, : -(-keys // page)].long()
            own_k, own_v = (pool[owned].flatten(0, 1)[:keys] for pool in (k, v))
            scores = q[starts[entry] :][:queries] @ own_k.T * size**-0.5
            hidden = Shape(queries, keys).distance[:, None] < 0
            parts.append(softmax(scores.masked_fill(hidden, -math.inf)) @ own_v)
        return torch.cat([*parts, q.new_zeros(spare, group, size)])

    most = max(queries for queries, _ in lengths)
    return Case(site, tensors, [len(lengths), 1, group, most, width * page, tokens, pages], dense)


def bare(batched, with_rows):
    """Attention that lacks batch axes, row axes or both."""
    n = Shape()
    batch, rows = (b,) * batched, (i,) * with_rows
    lead = (3,) * batched
    tensors = {"q": n.randn(*lead, *(5,) * with_rows, 16)}
    tensors |= {name: n.randn(*lead, 70, 16) for name in "kv"}
    at, d, e, outer = reader(tensors), axis("d", 16), axis("e", 16), (*batch, *rows)
    sizes = tuple(one.size for one in outer)
    site = Site(
        tuple(operands(tensors).values()),
        batch=batch,
        rows=rows,
        key=j,
        feature=e,
        score=dot(d, at("q", *outer, d), at("k", *batch, j, d)),
        value=at("v", *batch, j, e),
        dtype=F32,
        out=Layout((*sizes, e.size), (*outer, e)),
        stats=Layout(sizes, outer),
    )

    def dense(q, k, v):
        return (softmax(q.view(*lead, -1, 16) @ k.mT) @ v).view(q.shape)

    return Case(site, tensors, [3, 1, 1, 5, 70], dense)
