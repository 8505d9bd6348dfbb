"""Random attention, and near misses, as Python source."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from attnfuse import serving

# Applied to the scores `s`, which are [batch, heads, queries, keys].
STEPS = [
    "s = s * 0.5",
    "s = s / math.sqrt(q.shape[-1])",
    "s = -0.7 * s + 1",
    "s *= {per_head}",
    "s = s / ({scalar} + 1)",
    "s = s + {bias}",
    "s.sub_({bias}, alpha=0.5)",
    "s = {bias} - s",
    "s = 2 * torch.tanh(s / 2)",
    "s = s + {per_head} * -(rows - columns).abs().clamp(max=3)",
    "s = s + {table}[(columns - rows).clamp(-3, 3) + 3].permute(2, 0, 1)",
    "s = s * torch.sigmoid(s)",
    "s = s.transpose(1, 2).contiguous().transpose(1, 2)",
    "s = s.flatten(0, 1).mul(0.9).unflatten(0, s.shape[:2])",
    "s = s.float()",
    "s = s + {bias}.detach()",
    "s[:, :1] += 0.5",
    "s[..., 1:2, :] *= 0.5",
    "s = F.softplus(s, 2) - F.gelu(s)",
    "s = torch.lerp(s, {bias}.to(s.dtype), 0.25)",
    "s = torch.addcmul(s, {per_head}, {bias}, value=0.5)",
    "s = s - torch.log1p((rows - columns).abs().to(s.dtype))",
    "s = s + F.pad({bias}[..., 1:], (1, 0), value=0.5)",
    "s = s + {bias}.flip(-1).roll(1, -1)",
    "s = s + F.embedding((rows - columns).div(2, rounding_mode='trunc') % 7, {table})[..., 0]",
    "s = torch.where((rows + columns) % 2 == 0, s, s * 0.5)",
    "s = s.tril(2)",
    "s[..., 0] -= 1",
    "s[..., 1:] = s[..., 1:] + {bias}[..., 1:]",
]
KINKS = ["s = s.clamp(-0.5, 0.5)", "s = F.relu(s)", "s = torch.maximum(s, {bias})"]
KINKS += ["s = F.leaky_relu(s, 0.2)", "s = s.abs()", "s = s.clamp(min=-2e4)"]
# Each keeps at least one key in every row.
MASKS = [
    "columns <= rows",
    "(columns <= rows + 2) & (columns > rows - 70) | (columns == 0)",
    "torch.ones(s.shape[-2:], dtype=torch.bool).tril(1)",
    "{keep}",
    "({ids}[:, None, None, :] == {ids}[:, :1, None, None])",
    "columns < {length}",
    "columns % 3 != 1",
    "(columns // 4 == rows // 4) | (columns < 1)",
    "(columns - rows.clamp(max=k.shape[2] - 1)).abs() <= 3",
    "torch.ones(s.shape[-2:]).triu(1).logical_not()",
    "(columns.int() * 2 <= rows.int()) ^ (columns == 1)",
]
EMPTYING_MASKS = ["columns < rows", "(columns <= rows) & (columns >= {length})"]
FILLS = [
    "s = s.masked_fill(~({mask}), -math.inf)",
    "s = torch.where({mask}, s, torch.finfo(s.dtype).min)",
    "s.masked_fill_(~({mask}), -1e4)",
    "s = s.masked_fill(~({mask}), -3.0)",
    "s[(~({mask})).expand_as(s)] = -math.inf",
]
ADDITIONS = [
    "s = s + torch.where({mask}, 0.0, -math.inf).to(s.dtype)",
    "s = s + (~({mask})).to(s.dtype) * torch.finfo(s.dtype).min",
    "s = s + ({mask}).to(s.dtype).log()",
    "s = s - 1e4 * (1 - ({mask}).to(s.dtype))",
]
SOFTMAXES = [
    "p = s.softmax(-1)",
    "p = F.softmax(s, dim=3, dtype=torch.float32)",
    "p = F.softmin(-s, -1)",
    "p = s.flatten(0, 2).softmax(1).view(s.shape)",
    "p = s.transpose(1, 3).softmax(1).transpose(1, 3)",
]
# These need every row to see a key.
FULL_SOFTMAXES = [
    "s = s.float(); p = (s - s.amax(-1, keepdim=True)).exp(); p = p / p.sum(-1, keepdim=True)",
    "s = s.float(); p = (s - s.logsumexp(-1, keepdim=True)).exp()",
    "p = s.float().log_softmax(-1).exp()",
    "p = torch.cat([s, {per_head}.to(s.dtype).expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1]",
]
WEIGHTS = ["p = p * {keep}", "p = p.masked_fill(~{keep}, 0.0)", "p = F.dropout(p, 0.5, False)"]
WEIGHTS += ["p = p.nan_to_num(0.0)", "p = p * {per_head}", "p = p * {bias}.sigmoid()"]
SCORES = [
    "s = q @ k.transpose(2, 3)",
    "s = torch.einsum('bhid,bhjd->jbih', q, k).permute(1, 3, 2, 0)",
    "s = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2])",
    "s = (k @ (q * 0.5).mT).mT",
    "s = (q[:, :, :, None] * k[:, :, None]).sum(-1)",
    "s = q.float() @ (k * {scalar}).float().mT",
    "s = q @ k.mT + q[..., :1] @ k[..., :1].mT",
]
RESULTS = [
    "out = p @ v",
    "out = torch.einsum('bhij,bhje->bihe', p, v)",
    "out = (p @ v).transpose(1, 2).reshape(p.shape[0], p.shape[2], -1)",
    "out = torch.bmm(p.flatten(0, 1), v.flatten(0, 1))",
    "out = (v.mT @ p.mT).mT.contiguous().mul_(2)",
]
GROUPINGS = [
    "{x} = {x}[:, :, None].expand(-1, -1, {group}, -1, -1).flatten(1, 2)",
    "{x} = {x}.repeat_interleave({group}, 1)",
    "{x} = {x}.repeat(1, {group}, 1, 1)",
    "{x} = {x}[:, torch.arange({x}.shape[1] * {group}) // {group}]",
]
WRITES = [
    "{x}.index_copy_(2, {slots}, {new})",
    "{x}[:, :, {slots}] = {new}",
    "{x}[:, :, -1:] = {new} * 2",
    "{x}.scatter_(2, {slots}.view(1, 1, 1, 1).expand_as({new}), {new})",
    "{x}[:, :, 1:] = {x}[:, :, :-1].clone()",
    "{x}.transpose(0, 2)[{slots}] = {new}.transpose(0, 2)",
    "{x}[:, :, :1, :2].copy_({new}[..., 2:4].float())",
    "{x}.index_add_(2, {slots}, {new})",
    "{x}.copy_({x}.roll(-1, 2))",
]
READS = ["{x} = {x}.index_select(2, {order})", "{x} = {x}[:, :, {order} - {x}.shape[2]]"]
READS += ["{x} = torch.cat([{x}[:, :, 1:], {x}[:, :, :1]], 2)", "{x} = {x}.flip(2)"]
READS += ["{x} = {x}.index_copy(2, {slots}, {new})", "{x} = {x}.clone(); {x}[:, :, :1] = {new}"]
READS += ["{x} = {x}.gather(2, {order}.view(1, 1, -1, 1).expand_as({x}))"]
# Lines that may prevent a fusion, by where they go.
NEAR_MISSES = {
    "scores": [
        "extra = s.mean().to(v.dtype)",
        "s = s - s.mean(-2, keepdim=True)",
        "s = s.flip(-1)",
        "s = torch.cat([s[..., :1] * 2, s[..., 1:]], -1)",
        "s[..., 1:] = s[..., :-1].clone()",
        "s[..., :1] = (s - s[..., :1]).sum(-1, keepdim=True) / 64",
        "s = s.roll(1, 1)",
        "s = s.cumsum(-1) / 8",
        "s = s.reshape(s.mT.shape).mT",
        "s = s + s.softmax(-2)",
        "s = s + s.logsumexp(-1, keepdim=True) * 0.5",
    ],
    "weights": [
        "extra = p.to(v.dtype)",
        "extra = p.to(v.dtype) @ k",
        "p = p * p",
        "p = p + 0.01",
        "p = p.flip(-1)",
        "p = p.roll(1, 2)",
        "p = p - p.mean(1, keepdim=True)",
        "p = p / p.sum(-1, keepdim=True).clamp(min=0.5)",
        "p = p.detach() * 0.5 + p",
    ],
}


@dataclass
class Source:
    lines: list[str] = field(default_factory=list)
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    grad: bool = False
    dynamic: bool = False
    legal: bool = True  # it should fuse

    @property
    def text(self):
        body = "\n    ".join(["extra = None", *self.lines, "return out, extra"])
        return f"def attention({', '.join(self.inputs)}):\n    {body}\n"

    def function(self):
        scope = {"torch": torch, "F": F, "math": math, "serving": serving}
        exec(self.text, scope)
        return scope["attention"]

    def __repr__(self):
        given = {n: (tuple(t.shape), t.stride(), t.dtype) for n, t in self.inputs.items()}
        return f"\n{self.text}# grad={self.grad} dynamic={self.dynamic} {given}"


class _Writer:
    """A `{name}` in a line becomes an input the first time that it is used."""

    def __init__(self, draw):
        self.pick = lambda *options: draw(st.sampled_from(options))
        self.permutation = lambda: draw(st.permutations(range(4)))
        pick, self.random = self.pick, torch.Generator().manual_seed(draw(st.integers(0, 99)))
        self.batch, self.kv_heads, self.group = pick(2, 1, 3), pick(2, 1, 3), pick(1, 2, 3)
        self.queries, self.keys = pick(5, 1, 2, 17, 66), pick(7, 2, 5, 64, 65, 150)
        self.size, self.heads = pick(8, 5, 16, 24), self.kv_heads * self.group
        self.dtype = pick(*[torch.float32] * 4, torch.bfloat16, torch.float16)
        self.source = Source(grad=pick(False, False, True), dynamic=pick(*[False] * 9, True))

    def randn(self, *shape):
        return (torch.randn(shape, generator=self.random) / 2).to(self.dtype)

    def __getitem__(self, name):
        if name not in self.source.inputs:
            self.source.inputs[name] = self._made(name)
        return name

    def _made(self, name):
        full = (self.batch, self.heads, self.queries, self.keys)
        if name in ("bias", "keep"):
            x = self.randn(*(self.pick(n, 1) for n in full[:3]), self.keys)
            return x if name == "bias" else (x > -0.3).index_fill(3, torch.tensor(0), True)
        return {
            "per_head": lambda: self.randn(self.heads, 1, 1).abs(),
            "scalar": lambda: self.randn().abs(),
            "table": lambda: self.randn(7, self.heads),
            "ids": lambda: self.randn(self.batch, self.keys).sign().long().sort().values,
            "length": lambda: torch.tensor(self.pick(1, self.keys // 2, self.keys)),
            "slots": lambda: torch.tensor([self.pick(0, self.keys - 1)]),
            "order": lambda: torch.randint(self.keys, (self.keys,), generator=self.random),
            "new": lambda: self.randn(self.batch, self.kv_heads, 1, self.size),
        }[name]()

    def add(self, *options, **fixed):
        line = self.pick(*options)
        for name, text in fixed.items():
            line = line.replace(f"{{{name}}}", str(text))
        self.source.lines.append(line.format_map(self))

    def tensor(self, name, *shape):
        """An input in any memory order, perhaps as a window on a larger one."""
        order, window = self.permutation(), self.pick("", "", "[:, :, 1:]", "[..., ::2]")
        shape = [*shape[:2], shape[2] + ("1" in window), shape[3] * (1 + ("2" in window))]
        self.source.inputs[f"{name}0"] = self.randn(*(shape[dim] for dim in order))
        self.add(f"{name} = {name}0.permute{tuple(order.index(d) for d in range(4))}{window}")

    def caches(self):
        shape = (self.batch, self.kv_heads, self.keys, self.size)
        sharing = self.pick("none", "none", "pool", "inputs", "same")
        if sharing == "pool":
            self.source.inputs["pool"] = self.randn(2, 2, *shape)
            self.add("k, v = pool[1]", "k, v = pool[0, 1], pool[1, 0]")
        elif sharing == "inputs" and not self.source.grad:
            self.source.inputs["k"], self.source.inputs["v"] = self.randn(2, *shape)
        else:
            self.tensor("k", *shape)
            self.add("v = k") if sharing == "same" else self.tensor("v", *shape)
        self.add("k_cache, v_cache = k, v")
        if self.pick(False, False, True):  # a reader of the old contents, used after any write
            self.add("k = k * 0.5", "v = v + 1", "extra = v * 2")

    def write(self, when, now):
        if when == now:
            for cache in self.pick(["k_cache", "v_cache"], ["k_cache"], ["v_cache"]):
                self.add(*WRITES, x=cache)

    def maybe_miss(self, place, now):
        if place == now:
            self.source.legal = False
            self.add(*NEAR_MISSES[place])

    def mask(self, may_empty):
        """Returns whether a row may be left with no key."""
        empties = may_empty and self.pick(False, False, True)
        mask = self.pick(*(EMPTYING_MASKS if empties else MASKS))
        self.add(*FILLS, *([] if empties else ADDITIONS), mask=mask)
        return empties

    def program(self):
        pick, source = self.pick, self.source
        miss = pick(None, None, None, "scores", "weights")
        when = None if source.grad else pick(None, "before", "before", "between", "after")
        source.legal = when != "between"
        self.tensor("q", self.batch, self.heads, self.queries, self.size)
        self.caches()
        self.write(when, "before")
        for x in "kv":
            if pick(False, False, True):
                self.add(*READS, x=x)
            if self.group > 1:
                self.add(*GROUPINGS, x=x, group=self.group)
        self.add("rows, columns = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])")
        self.add(*SCORES)
        # Rounding would put a half-precision score on the other side of a kink.
        kinks = KINKS if self.dtype == torch.float32 or not source.grad else []
        for _ in range(pick(1, 0, 2, 3)):
            self.add(*STEPS, *kinks)
        self.maybe_miss(miss, "scores")
        masks = pick(1, 0, 2)
        if masks:
            self.add("s = s + 0")  # an in-place fill must not spoil what backward has saved
        empties = [self.mask(masks == 1 and not source.grad) for _ in range(masks)]
        self.add(*SOFTMAXES, *([] if any(empties) else FULL_SOFTMAXES))
        if pick(False, False, True):
            self.add(*WEIGHTS)
        self.maybe_miss(miss, "weights")
        self.write(when, "between")
        self.add("p = p.to(v.dtype)")
        self.add(*RESULTS)
        self.write(when, "after")
        if "extra = v * 2" in source.lines and miss is None:
            self.add("extra = extra - v_cache")
        return source


@st.composite
def sources(draw):
    return _Writer(draw).program()
