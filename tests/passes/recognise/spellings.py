"""Each rule of recognition, as a spelling that must fuse and a near miss that must not.

A function's parameter names choose its inputs.
"""

import inspect
import math

import torch
import torch.nn.functional as F

BATCH, HEADS, KV_HEADS, QUERIES, KEYS, SIZE = 2, 6, 3, 9, 70, 16
MINIMUM = torch.finfo(torch.float32).min


def inputs_for(function):
    torch.manual_seed(0)
    keep = torch.rand(BATCH, 1, QUERIES, KEYS) > 0.3
    keep[..., 0] = True
    known = {
        "q": torch.randn(BATCH, HEADS, QUERIES, SIZE) / 2,
        "x": torch.randn(BATCH, HEADS, KEYS, SIZE) / 2,  # as many queries as keys
        "k": torch.randn(BATCH, HEADS, KEYS, SIZE) / 2,
        "v": torch.randn(BATCH, HEADS, KEYS, SIZE),
        "kg": torch.randn(BATCH, KV_HEADS, KEYS, SIZE) / 2,
        "vg": torch.randn(BATCH, KV_HEADS, KEYS, SIZE),
        "keep": keep,
        "bias": torch.randn(HEADS, QUERIES, KEYS),
        "per_head": torch.rand(HEADS, 1, 1) + 0.5,
        "table": torch.randn(17, HEADS),
        "mix": torch.randn(HEADS, HEADS),
        "ids": torch.randint(3, (BATCH, KEYS)).sort().values,
        "slots": torch.randperm(KEYS)[:41],
        "weight": torch.randn(3 * SIZE, SIZE) / 4,
    }
    return [known[name] for name in inspect.signature(function).parameters]


def attend(scores, v):
    return scores.softmax(-1) @ v


def offsets(q, k):
    return torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None]


def repeated(x):
    return x.unsqueeze(2).expand(-1, -1, 2, -1, -1).flatten(1, 2)


def in_place(q, k, v, keep, bias):
    scores = q @ k.mT
    scores /= 4
    scores.add_(bias, alpha=0.5).clamp_(max=1.0).masked_fill_(~keep, -math.inf)
    return attend(scores, v)


def assigned_mask(q, k, v):
    scores = q @ k.mT
    scores[..., 50:] = -math.inf
    scores[:, :2, :, :3] += 1.0
    scores[..., KEYS:] = 0  # an empty slice, as the last turn of a loop may write
    return attend(scores, v)


def changed_in_slices(q, k, v, bias):
    scores = q @ k.mT
    scores[..., 1:, 1:] += bias[..., 1:, 1:]
    scores[..., :1, :] *= 0.5
    scores[..., 2] -= 1.0
    scores[..., 3:9] = scores[..., 3:9].tanh()
    return attend(scores, v)


def column_from_its_row(q, k, v):
    scores = q @ k.mT
    scores[..., :1] = (scores - scores[..., :1]).amax(-1, keepdim=True)
    return attend(scores, v)


def projection_clamped_in_place(q, k, weight):
    v = F.linear(k, weight[:SIZE])
    v.clamp_(-0.3, 0.3)
    return attend(q @ k.mT, v)


def rounded_length(q, k, v):
    kept = len(torch.arange(0.5, k.shape[2] / 2))
    k, v = (torch.cat(x.split([kept, x.shape[2] - kept], 2)[::-1], 2) for x in (k, v))
    return attend(q @ k.mT, v)


def keys_overwritten(q, k, v):
    k = k.clone()
    scores = q @ k.mT
    q.mul_(2)
    return attend(scores, v)


def by_hand(q, k, v):
    scores = q @ k.mT
    weights = torch.exp(scores - scores.amax(-1, keepdim=True).detach())
    return (weights @ v) / weights.sum(-1)[..., None]


def renormalised(q, k, v, keep):
    weights = (q @ k.mT).exp() * keep
    return (weights / weights.sum(-1, keepdim=True)) @ v


def changed_before_its_sum(q, k, v):
    terms = q[..., None, :] * k[:, :, None]
    terms[..., 0] = 0
    return attend(terms.sum(-1), v)


def sink_column(q, k, v, per_head):
    scores = q @ k.mT
    sinks = per_head.expand(*scores.shape[:-1], 1)
    return torch.cat([sinks, scores], -1).softmax(-1)[..., 1:] @ v


def real_column_dropped(q, k, v):
    return (q @ k.mT).softmax(-1)[..., 10:] @ v[:, :, 10:]


def sink_by_logsumexp(q, k, v, per_head):
    scores = q @ k.mT
    return attend(scores, v) * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - per_head)


def unsqueezed_in_place(q, k, v):
    scores = q @ k.mT
    scores.unsqueeze_(0)
    return attend(scores, v)


def detached_in_place(q, k, v):
    return (q @ k.mT).softmax(-1).detach_() @ v


def returned(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def multi_head(q, k, weight, need_weights=False):
    found = F.multi_head_attention_forward(
        *(t[0].transpose(0, 1) for t in (q, k, k)),
        *(SIZE, 2, weight, None, None, None, False, 0.0, weight[:SIZE], None),
        need_weights=need_weights,
    )
    return found if need_weights else found[0]


# rule: (the spelling, how many ops it becomes)
MATCHES = {
    "matmul": (lambda q, k, v: attend(torch.matmul(q, k.transpose(2, 3)) / 4, v), 1),
    "baddbmm": (
        lambda q, k, v, bias: attend(torch.baddbmm(bias, q[0], k[0].mT, beta=2, alpha=0.3), v[1]),
        1,
    ),
    "einsum": (
        lambda q, k, v: torch.einsum(
            "jhbi,bhje->ibeh", torch.einsum("bhid,bhjd->jhbi", q, k).softmax(0), v
        ),
        1,
    ),
    "transposed scores": (lambda q, k, v: (v.mT @ (k @ q.mT).softmax(-2)).mT, 1),
    "one query vector": (lambda q, k, v: (k[0, 0] @ q[0, 0, 0]).softmax(0) @ v[0, 0], 1),
    "product by broadcasting": (
        lambda q, k, v: attend((q[..., None, :] * k[:, :, None]).sum(-1), v),
        1,
    ),
    "values by broadcasting": (
        lambda q, k, v: ((q @ k.mT).softmax(-1)[..., None] * v[:, :, None]).sum(-2),
        1,
    ),
    "linear as the product": (
        lambda q, k, v: F.linear(F.linear(q, k[0, 0]).softmax(-1), v[0, 0].T),
        1,
    ),
    "heads in the batch": (
        lambda q, k, v: torch.bmm((q @ k.mT).flatten(0, 1).softmax(-1), v.flatten(0, 1)).view_as(q),
        1,
    ),
    "six dimensions": (
        lambda q, k, v: attend(
            q.view(2, 2, 3, 3, 3, SIZE) @ k.view(2, 2, 3, 1, KEYS, SIZE).mT,
            v.view(2, 2, 3, 1, KEYS, SIZE),
        ),
        1,
    ),
    "repeat_kv": (lambda q, kg, vg: attend(q @ repeated(kg).mT, repeated(vg)), 1),
    "groups in two orders": (
        lambda q, kg, vg: attend(q @ kg.repeat(1, 2, 1, 1).mT, vg.repeat_interleave(2, 1)),
        1,
    ),
    "gathered keys": (
        lambda q, k, v, slots: attend(q @ k.index_select(2, slots).mT, v[:, :, slots]),
        1,
    ),
    "a length rounded from a float": (rounded_length, 1),
    "concatenated keys": (
        lambda q, k, v, x: attend(q @ torch.cat([k, x], 2).mT, torch.cat([x, v], 2)),
        1,
    ),
    "concatenated scores": (
        lambda q, k, v, x: attend(torch.cat([q @ k.mT, q @ x.mT], -1), torch.cat([v, x], 2)),
        1,
    ),
    "in place": (in_place, 1),
    "values changed in place": (projection_clamped_in_place, 1),
    "assigned mask": (assigned_mask, 1),
    "slices": (changed_in_slices, 1),
    "boolean mask": (lambda q, k, v, keep: attend(torch.where(keep, q @ k.mT, MINIMUM), v), 1),
    "logarithm of a mask": (lambda q, k, v, keep: attend(q @ k.mT + keep.float().log(), v), 1),
    "triangle": (
        lambda x, k, v: attend(x @ k.mT + torch.full((KEYS, KEYS), -math.inf).triu(1), v),
        1,
    ),
    "window or prefix": (
        lambda x, k, v: attend(
            (x @ k.mT).masked_fill((offsets(x, k).abs() > 5) & (torch.arange(KEYS) > 3), -1e9), v
        ),
        1,
    ),
    "documents": (
        lambda x, k, v, ids: attend(
            (x @ k.mT).masked_fill((ids[:, :, None] != ids[:, None])[:, None], -math.inf), v
        ),
        1,
    ),
    "alibi": (lambda q, k, v, per_head: attend(q @ k.mT - per_head * offsets(q, k).abs(), v), 1),
    "position table": (
        lambda q, k, v, table: attend(
            q @ k.mT + table[offsets(q, k).clamp(-8, 8) + 8].movedim(-1, 0), v
        ),
        1,
    ),
    "soft cap": (lambda q, k, v: attend(2 * (q @ k.mT / 2).tanh(), v), 1),
    "activations": (
        lambda q, k, v: attend(F.softplus(F.leaky_relu(F.gelu(q @ k.mT))).square(), v),
        1,
    ),
    "softmin": (lambda q, k, v: F.softmin(q @ k.mT, -1) @ v, 1),
    "exp of log_softmax": (lambda q, k, v: (q @ k.mT).log_softmax(-1).exp() @ v, 1),
    "two products": (lambda q, k, v: attend(q @ k.mT + q[..., :4] @ v[..., :4].mT / 2, v), 1),
    "distances": (
        lambda q, k, v: attend(2 * q @ k.mT - k.square().sum(-1)[:, :, None], v),
        1,
    ),
    "softmax by hand": (by_hand, 1),
    "masked and normalised again": (renormalised, 1),
    "a softmax masked and normalised again": (
        lambda q, k, v, keep: ((p := (q @ k.mT).softmax(-1) * keep) / p.sum(-1, True)) @ v,
        2,
    ),
    "sink column": (sink_column, 1),
    "sink by logsumexp": (sink_by_logsumexp, 1),
    "difference of maps": (
        lambda q, k, v, per_head: ((q @ k.mT).softmax(-1) - per_head * (q @ v.mT).softmax(-1)) @ v,
        2,
    ),
    "mask after softmax": (lambda q, k, v, keep: ((q @ k.mT).softmax(-1) * keep) @ v, 1),
    "sdpa": (
        lambda q, kg, vg, keep: F.scaled_dot_product_attention(
            q, kg, vg, keep, scale=0.4, enable_gqa=True
        ),
        1,
    ),
    "multi_head_attention_forward": (lambda q, k, weight: multi_head(q, k, weight), 1),
}

# rule: (the near miss, words from the reason)
MISSES = {
    "matmul": (lambda x, k, v: (x @ k.mT).softmax(-2) @ v, "does not run over"),
    "einsum": (
        lambda q, k, v, mix: attend(torch.einsum("bhij,hg->bgij", q @ k.mT, mix), v),
        "talking heads",
    ),
    "heads in the batch": (
        lambda q, k, v: (q @ k.mT).flatten(2).softmax(-1).view(-1, HEADS, QUERIES, KEYS) @ v,
        "does not run over",
    ),
    "product by broadcasting": (changed_before_its_sum, "not plain products"),
    "exp of log_softmax": (
        lambda x, k, v: (x @ k.mT).log_softmax(-2).exp() @ v,
        "does not run over",
    ),
    "double precision": (lambda q, k, v: attend(q.double() @ k.double().mT, v.double()), "float64"),
    "slices": (column_from_its_row, "one column of the scores"),
    "in place": (keys_overwritten, "changes an input"),
    "activations": (lambda q, k, v: attend((q @ k.mT).cumsum(-1), v), "cumsum"),
    "boolean mask": (
        lambda q, k, v: attend(
            (s := q @ k.mT).masked_fill(s < s.topk(3).values[..., -1:], -math.inf), v
        ),
        "`topk` also needs the scores",
    ),
    "softmax by hand": (
        lambda q, k, v: (e := (q @ k.mT).exp()) / e.sum(1, keepdim=True) @ v,
        "`sum` also needs the scores",
    ),
    "sink column": (real_column_dropped, "includes keys that"),
    "mask after softmax": (lambda q, k, v: (q @ k.mT).softmax(-1).cumsum(-1) @ v, "cumsum"),
    "a view in place": (unsqueezed_in_place, "shape changed in place"),
    "detach in place": (
        detached_in_place,  # the reason is less exact on torch 2.11
        "passes through `detach_`" if torch.__version__ >= "2.12" else "do not come from a product",
    ),
    "one map for many values": (
        lambda q, k, v: attend(q[:1, :1] @ k[:1, :1].mT, v[..., :2].repeat(9, 1, 1, 1)),
        "times the work",
    ),
    "other readers": (returned, "leave the graph"),
    "multi_head_attention_forward": (
        lambda q, k, weight: multi_head(q, k, weight, need_weights=True),
        "weights",
    ),
}
