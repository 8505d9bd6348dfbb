"""A scenario: attention as Python source, with events in it, and the calls that are made of it.

It is a dict of choices. The first option of each is the plainest, so a scenario that fails is
simplified by putting choices back to that.
"""

import math

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

HEADS, SIZE = 2, 8

QUERIES = ["", "q = q * 0.3", "q = q @ weight", "q = q.clone()", "q = q / gain", "q = q[:, :, :2]"]
KEYS = [
    "",
    "k = k * 2",
    "k = F.linear(k, weight)",
    "v = v.mT.contiguous().mT",
    "k, v = k[:, :, order], v[:, :, order]",
    "k, v = torch.cat([old[:, :, 1:], k[:, :, :1]], 2), torch.cat([old[:, :, 1:], v[:, :, :1]], 2)",
    "old.index_copy_(2, slot.long(), k[:, :, :1].detach()); k = old",
    "old[:, :, -1:] = v[:, :, :1].detach(); v = old",
    "k = old * 0.5",
]
MASKS = [
    "columns <= rows",
    "keep",
    "~keep",
    "mask == 0",
    "columns < rows",
    "torch.ones(s.shape[-2:]).tril() > 0",
    "columns // 3 == rows // 3",
    "stamps <= stamps[rows % len(stamps)] + slot % 2",
    "keep[:1] >= keep[:, :1]",
]
STEPS = [
    "",
    "s = s * gain",
    "s = s + bias",
    "s = s + mask",
    "s += bias * 2",
    "s = s + (columns - rows) * 0.7",
    "s = 3 * (s / 3).tanh()",
    "s[..., :1] *= gain",
    "s[..., :1] = s[..., :1].square() / 9",
    "s[..., 1:, :] -= bias[1:]",
    "extra = bias.clone(); extra[:, :2] += gain; s = s + extra",
    "extra = torch.zeros_like(bias); extra.masked_fill_(~({mask}), -math.inf); s = s + extra",
    "s = s + table[(columns - rows).clamp(-2, 2) + 2]",
    "s = s.masked_fill(~({mask}), -math.inf)",
    "s = torch.where({mask}, s, torch.finfo(torch.float32).min)",
    "s.masked_fill_(~({mask}), -1e4)",
]
SDPA = "out = F.scaled_dot_product_attention(q, k, v, mask)"
SOFTMAXES = [
    "p = s.softmax(-1)",
    SDPA,
    "p = s.log_softmax(-1).exp()",
    "p = (s - s.logsumexp(-1, keepdim=True)).exp()",
    "p = (s - (s.logsumexp(-1, keepdim=True) + bias[0])).exp()",
    "p = torch.cat([s, gain.expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1]",
    "p = (s - s.amax(-1, keepdim=True).detach()).exp(); {weights}; p = p / p.sum(-1, keepdim=True)",
    "p = s.exp(); {weights}; p = p / p.sum(-1, keepdim=True)",
    "p = s.exp(); {weights}; total = p.sum(-1, keepdim=True)",
    "p = s.softmax(-1); {weights}; p = p / p.sum(-1, keepdim=True)",
]
WEIGHTS = [
    "",
    "p = p * ({mask})",
    "p = p.masked_fill(~({mask}), 0)",
    "p = p.tril()",
    "p = p * bias.sigmoid()",
    "p = p * edges",
    "p = p / edges.sum(-1, keepdim=True)",
    "p = p * gain",
    "p = p.nan_to_num()",
    "p = torch.where(p.isnan(), 0, p)",
]
RESULTS = [
    "",
    "out = out.transpose(1, 2).contiguous()",
    "out = out.transpose(1, 2).flatten(2)",
    "out = out.mT.clone()",
    "out = F.dropout(out, 0.5, training=False)",
    "out = out * 1",
    "out = out @ weight",
    "out += gain",
    "out = out.unflatten(-1, (2, 4)).permute(0, 1, 3, 2, 4).contiguous()",
]
# `{x}` is any tensor that exists at that point. `@` stands for the line that follows.
EVENTS = [
    "",
    "torch._dynamo.graph_break()",
    "with torch.no_grad(): @",
    "with torch.no_grad(): {x}.mul_(0.5)",
    "with torch.no_grad(): {x}.add_(gain)",
    "with torch.no_grad(): {x}[..., :1] = 0.25",
    "{x} += 0.25",
    "{x} = {x}.detach()",
    "{x} = ({x} * 1.5).detach_()",
    "{x} = {x} + 0.5; {x}.unsqueeze_(0); {x} = {x}[0]",
    "extra = {x}.clone()",
    "keep.logical_not_()",
    "order.add_(1).remainder_(2)",
    "old.index_copy_(2, slot.long(), q[:, :, :1].detach()); slot += 1",
]
WRAPPERS = [
    "result = body()",
    "with torch.no_grad(): result = body()\n    result[0].add_(gain)",
    "with torch.inference_mode(): result = body()",
    "result = checkpoint(body, use_reentrant=False)",
    "with forward_ad.dual_level():\n"
    "        q = forward_ad.make_dual(q, q.flip(-1))\n"
    "        result = [forward_ad.unpack_dual(body()[0] + q.sum()).tangent, None]",
]
FLOATS = ["q", "k", "v", "old", "bias", "mask", "edges", "table", "weight", "gain"]
NAMES = [*FLOATS, "keep", "order", "slot", "stamps"]
EVERY_EDIT = "all that eager allows"

_PROGRAM = {
    "queries": QUERIES,
    "keys": KEYS,
    "first step": STEPS,
    "second step": STEPS,
    "mask": MASKS,
    "softmax": SOFTMAXES,
    "inner weights": WEIGHTS,
    "first weights": WEIGHTS,
    "second weights": WEIGHTS,
    "result": RESULTS,
    "wrapper": WRAPPERS[:1] * 6 + WRAPPERS,
    "learnt": [
        (),
        ("q", "k", "v"),
        ("q", "k", "v"),
        ("v",),
        ("q", "bias", "gain", "table", "edges"),
    ],
    "default dtype": [torch.float32] * 6 + [torch.bfloat16, torch.float64],
}
_EVENT = {"event": EVENTS, "place": range(11), "target": range(16)}
_CALL = {
    "lengths": [(5, 7), (7, 7), (2, 3), (3, 140)],
    "layout": ["dense", "dense", "transposed", "gaps"],
    "sharing": ["none", "none", "apart", "interleaved", "overlapping"],
    "numbers": ["tame", "tame", "large", "saturated", "NaN", "infinity", "vast"],
    "edit": [None, "result", "result", EVERY_EDIT, EVERY_EDIT],
    "tangent": [False] * 9 + [True],
}
CHOICES = _PROGRAM | {
    f"{name} {n}": options
    for group in (_EVENT, _CALL)
    for name, options in group.items()
    for n in (0, 1)
}
# A program with every choice unusual would seldom run in eager, or be fused.
_OFTEN_PLAIN = {"first weights", "second weights", "second step", "event 0", "event 1"}
scenarios = st.fixed_dictionaries(
    {
        name: st.sampled_from([options[0]] * (len(options) * (name in _OFTEN_PLAIN)) + [*options])
        for name, options in CHOICES.items()
    }
)


def source(scenario):
    weights = scenario["inner weights"] or "pass"
    lines = [
        scenario["queries"],
        scenario["keys"],
        "s = q @ k.mT; rows, columns = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])",
        "bias, mask, edges, keep = (x[: q.shape[2]] for x in (bias, mask, edges, keep))",
        scenario["first step"],
        scenario["second step"],
        scenario["softmax"].replace("{weights}", weights),
        scenario["first weights"],
        scenario["second weights"],
        "out = p @ v / total" if "total" in scenario["softmax"] else "out = p @ v",
        scenario["result"],
    ]
    if scenario["softmax"] == SDPA:  # the lines before it are dead
        lines[6:10] = "", "", "", SDPA
    lines = [line.replace("{mask}", scenario["mask"]) or "pass" for line in lines]
    for n in (0, 1):
        event, place = scenario[f"event {n}"], scenario[f"place {n}"]
        made = (
            ["s"] * (place > 2)
            + ["p"] * (place > 6 and scenario["softmax"] != SDPA)
            + ["out"] * (place > 9)
        )
        known = ["q", "k", "v", "old", "bias", "mask", *made]
        event = event.replace("{x}", known[scenario[f"target {n}"] % len(known)])
        if "@" not in event:
            lines[place] = f"{event}\n{lines[place]}"
        elif "\n" not in lines[place] and not lines[place].startswith("with"):
            lines[place] = event.replace("@", lines[place])
    kept = [line for line in "\n".join(lines).splitlines() if line not in ("", "pass")]
    body = "\n    ".join(["extra = None", *kept, "return out, extra"])
    names = ", ".join(NAMES)
    wrapper = scenario["wrapper"].replace("body()", f"body({names})")
    wrapper = wrapper.replace("(body,", f"(body, {names},")
    return (
        f"def body({names}):\n    {body}\n\ndef step({names}):\n    {wrapper}\n    return result\n"
    )


def function(scenario):
    scope = {"torch": torch, "F": F, "math": math, "checkpoint": checkpoint}
    scope["forward_ad"] = forward_ad
    exec(source(scenario), scope)
    return scope["step"]


def inputs(scenario, call, dtype):
    """The arguments of one call, by name: the same numbers each time that it is asked."""
    random = torch.Generator().manual_seed(call)

    def randn(*shape):
        return torch.randn(shape, generator=random, dtype=torch.float32).to(dtype)

    queries, keys = scenario[f"lengths {call}"]
    numbers, layout = scenario[f"numbers {call}"], scenario[f"layout {call}"]
    q, k = randn(2, HEADS, queries, SIZE), randn(2, HEADS, keys, SIZE)
    q *= {"large": 6, "saturated": 100}.get(numbers, 0.5)
    if layout == "transposed":
        q, k = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k))
    elif layout == "gaps":
        q, k = (x.repeat_interleave(2, -1)[..., ::2] for x in (q, k))
    pool = randn(2, 2, HEADS, keys, SIZE)
    old, v = {
        "none": lambda: [part.clone() for part in pool],
        "apart": pool.unbind,
        "interleaved": lambda: pool.unbind(1),
        "overlapping": lambda: (pool[0], pool.flatten(0, 1)[1:3]),
    }[scenario[f"sharing {call}"]]()
    keep = randn(queries, keys) > -0.5
    keep[:, 0], keep[-1] = True, False
    given = {"q": q, "k": k, "v": v, "old": old, "bias": randn(queries, keys)}
    given["mask"] = torch.zeros_like(given["bias"]).masked_fill(~keep & keep[:, :1], -math.inf)
    given["edges"] = randn(queries, keys).abs() * keep
    given |= {"table": randn(5), "weight": randn(SIZE, SIZE) / 3, "gain": randn().abs() + 0.5}
    given |= {"keep": keep, "order": torch.randint(keys, (keys,), generator=random)}
    given["slot"] = torch.tensor([1], dtype=torch.int32)
    given["stamps"] = torch.arange(keys) + (2**62 if numbers == "vast" else 0)
    if numbers in ("NaN", "infinity"):
        spoilt = given[("k", "bias")[call]]
        spoilt[(-1,) * spoilt.ndim] = math.nan if numbers == "NaN" else math.inf
    for name in scenario["learnt"]:
        given[name] = given[name].detach().requires_grad_()
    return given
