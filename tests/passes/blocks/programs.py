"""Programs that no kernel can express. They take their inputs by name, from `inputs_for`."""

import inspect
import math

import torch
import torch.nn.functional as F

HEADS, SIZE, CLASSES = 3, 8, 300
SMALL = {"blocks_from": 2**14}  # so that these sizes take many blocks


def inputs_for(function, length=96, dtype=torch.float32):
    def randn(*shape):
        return torch.randn(shape).to(dtype)

    labels = torch.randint(CLASSES, (2, length))
    labels[:, ::7] = -100
    known = {name: randn(2, HEADS, length, SIZE) for name in "qkv"} | {
        "x": randn(2, length, 16),
        "w": randn(CLASSES, 16) / 4,
        "teacher": randn(CLASSES, 16) / 4,
        "labels": labels,
        "a": randn(length, 16) / 2,
        "b": randn(length, 16) / 2,
        "mixing": randn(2, HEADS, HEADS) / 2,
        "bias": randn(HEADS, length, length),
        "keep": torch.ones(length, length, dtype=torch.bool).tril(),
    }
    return [known[name] for name in inspect.signature(function).parameters]


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def future(q):
    position = torch.arange(q.shape[-2], device=q.device)
    return position > position[:, None]


def stick_breaking(q, k, v):
    s = scores(q, k)
    rest = F.logsigmoid(-s).tril(-1).flip(-1).cumsum(-1).flip(-1)
    return (s + rest).exp().tril(-1) @ v


def talking_heads(q, k, v, mixing):
    s = torch.einsum("bhij,hg->bgij", scores(q, k), mixing[0]).masked_fill(future(q), -math.inf)
    return torch.einsum("bhij,hg->bgij", s.softmax(-1), mixing[1]) @ v


def top_k(q, k, v):
    s = scores(q, k)
    return s.masked_fill(s < s.topk(4).values[..., -1:], -math.inf).softmax(-1) @ v


def sparsemax(q, k, v):
    s = scores(q, k)
    means = (s.sort(descending=True).values.cumsum(-1) - 1) / torch.arange(1, s.shape[-1] + 1)
    return (s - means.amax(-1, keepdim=True)).relu() @ v


def in_float64(q, k, v, keep):
    return scores(q.double(), k.double()).masked_fill(~keep, -math.inf).softmax(-1) @ v.double()


def edited_in_place(q, k, v, bias):
    s = scores(q, k)
    s += bias
    s.masked_fill_(future(q), -math.inf)
    return s.softmax(-1).cumsum(-1).tril() @ v


def with_an_added_mask(q, k, v):
    s = scores(q, k).sin() + torch.full(future(q).shape, -math.inf).triu(1)
    weights = s.softmax(-1)
    return (weights @ v).transpose(1, 2), weights.sum(-2)


def with_late_values(q, k, v):
    weights = scores(q, k).sin().softmax(-1)
    largest = weights.detach().amax()
    return weights @ v.tanh(), largest + 1


def with_a_sink(q, k, v, mixing):
    s = torch.cat([scores(q, k).sin(), mixing[0, 0, :, None, None].expand(*q.shape[:-1], 1)], -1)
    return s.softmax(-1)[..., :-1] @ v


def over_the_queries(q, k, v):
    return scores(q, k).sin().softmax(-2).square().sum(-2)[..., None] * v


def counting_hidden_keys(q, k, v):
    """A mean along the keys counts those that are hidden, and so does a later sigmoid."""
    s = scores(q, k).sin().tril()
    return (s - s.mean(-1, keepdim=True)).softmax(-1) @ v + s.sigmoid() @ v


def with_a_reversed_sum(q, k, v):
    s = scores(q, k).flip(-1).cumsum(-1).flip(-1) / 8
    return s.masked_fill(future(q), -math.inf).softmax(-1) @ v


def smoothed_loss(x, w, labels):
    z = 30 * torch.tanh(F.linear(x, w).float().sin() / 3).flatten(0, 1)
    loss = F.cross_entropy(z, labels.flatten(), label_smoothing=0.1)
    return loss + 1e-2 * z.logsumexp(-1).square().mean()


def shifted_loss(x, w, labels):
    logits = F.linear(x, w).sin()[:, :-1].contiguous()
    weights = torch.linspace(0.5, 2, CLASSES, dtype=x.dtype)
    return F.cross_entropy(logits.view(-1, CLASSES), labels[:, 1:].reshape(-1), weights)


def loss_of_each_token(x, w, labels):
    return F.cross_entropy(F.linear(x, w).sin().transpose(1, 2), labels, reduction="none")


def distillation(x, w, teacher):
    student, given = ((x @ each.T).sin().log_softmax(-1) for each in (w, teacher))
    return F.kl_div(student, given.detach(), log_target=True, reduction="batchmean")


def contrastive(a, b):
    s, index = (a @ b.T).sin(), torch.arange(len(a))
    return -s.log_softmax(1).diagonal().mean() - s.log_softmax(0)[index, index].mean()


def sinkhorn(a, b):
    cost, g = (a @ b.T).sin(), a.new_zeros(len(b))
    for _ in range(2):
        f = -(g - cost).logsumexp(1)
        g = -(f[:, None] - cost).logsumexp(0)
    return f, g


def indexer(q, k):
    return tuple((q @ k.mT).relu().sum(1).topk(4))


def with_global_tokens(q, k, v):
    position = torch.arange(q.shape[-2])
    keep = (position[:, None] - position).abs() < 30
    keep[:, 0] = True
    keep[0] = True
    return scores(q, k).double().masked_fill(~keep, -math.inf).softmax(-1) @ v.double()


def with_a_prefix(q, k, v):
    mask = torch.zeros(q.shape[-2], q.shape[-2])
    mask[:40, 40:] = -math.inf
    return (scores(q, k) + mask).double().softmax(-1) @ v.double()


def pairwise_loss(a, b):
    return F.binary_cross_entropy_with_logits((a @ b.T).cumsum(-1), torch.eye(len(a)))


def hardest_negatives(a, b):
    s = a @ b.T
    return s.diag() - s.clone().fill_diagonal_(-math.inf).topk(3).values.mean(-1)


# Each with its number of passes, and whether it leaves out hidden keys.
PROGRAMS = {
    stick_breaking: (1, True),
    talking_heads: (1, True),
    top_k: (1, False),
    sparsemax: (1, False),
    in_float64: (1, True),
    edited_in_place: (1, True),
    with_an_added_mask: (1, True),
    with_late_values: (1, False),
    with_a_sink: (1, False),
    over_the_queries: (1, False),
    counting_hidden_keys: (1, False),
    with_a_reversed_sum: (1, False),
    smoothed_loss: (1, False),
    shifted_loss: (1, False),
    loss_of_each_token: (1, False),
    distillation: (1, False),
    contrastive: (2, False),
    sinkhorn: (4, False),
    indexer: (1, False),
    with_global_tokens: (1, True),
    with_a_prefix: (1, True),
    pairwise_loss: (1, False),
    hardest_negatives: (1, False),
}
