"""Attention beyond a bare softmax. Each case has the number of kernel calls that it takes."""

import math

import torch
import torch.nn.functional as F

from tests.passes.recognise.spellings import MINIMUM, attend, offsets, repeated


def causal(q, k, fill=-math.inf):
    return (q @ k.mT / 4).masked_fill(offsets(q, k) > 0, fill)


def normalised(weights, v):
    return weights @ v / weights.sum(-1, keepdim=True)


def decayed(x, k, v, per_head):
    behind = -offsets(x, k)
    return (
        (x @ k.mT).tanh() * torch.where(behind >= 0, (per_head / 2) ** behind.clamp(min=0), 0)
    ) @ v


def normalised_first(q, k, v):
    weights = F.softplus(q @ k.mT)
    return (weights / (weights.sum(-1, keepdim=True) + 1e-6)) @ v


def retained(x, k, v):
    weights = (x @ k.mT).tanh() * (0.9 ** offsets(x, k).abs()).tril()
    return weights / weights.sum(-1, keepdim=True).abs().clamp(min=1) @ v


def normalised_over_queries(x, k, v):
    weights = (x @ k.mT).exp()
    return (weights / weights.sum(-2, keepdim=True)) @ v


def blended(q, k, v, bias, per_head):
    weights = (q @ k.mT).softmax(-1) * per_head + bias.softmax(-1)
    return (weights / weights.sum(-1, keepdim=True)) @ v


WEIGHTS = {
    "sigmoid": (lambda x, k, v: torch.sigmoid(causal(x, k) - 4) @ v, 1),
    "sigmoid under an added mask": (
        lambda q, k, v, keep: (q @ k.mT + torch.where(keep, 0, MINIMUM)).sigmoid() @ v,
        1,
    ),
    "squared ReLU of grouped heads": (
        lambda x, kg, vg: F.relu(causal(x, repeated(kg))).square() @ repeated(vg) / 70,
        1,
    ),
    "SiLU, masked afterwards": (
        lambda q, k, v, keep, bias: (F.silu(q @ k.mT + bias) * keep) @ v,
        1,
    ),
    "ELU": (lambda q, k, v: F.elu(q @ k.mT) @ v, 1),
    "signs": (lambda q, k, v: (q @ k.mT).sign() @ v, 1),
    "a fractional power": (lambda q, k, v: (q @ k.mT).relu().pow(1.5) @ v, 1),
    "exp, never normalised": (lambda q, k, v: (q @ k.mT).exp() @ v, 1),
    "feature maps": (
        lambda x, k, v: normalised(((F.elu(x) + 1) @ k.exp().mT).square().tril(), v),
        1,
    ),
    "normalised before the product": (normalised_first, 1),
    "by F.normalize": (lambda q, k, v: F.normalize((q @ k.mT).sigmoid(), p=1, dim=-1) @ v, 2),
    "a decay, normalised": (retained, 1),
    "log-sigmoid and hardswish": (lambda q, k, v: F.hardswish(F.logsigmoid(q @ k.mT)) @ v, 1),
    "a learnt decay": (decayed, 1),
    "distances": (lambda x, k, v: attend(-torch.cdist(x, k), v), 1),
    "no batch": (lambda q, k, v: (q[0, 0] @ k[0, 0].T).tanh() @ v[0, 0], 1),
    "a function of the softmax": (lambda x, k, v: causal(x, k).softmax(-1).square() @ v, 2),
    "a product of two maps": (
        lambda q, k, v: ((q @ k.mT).softmax(-1) * (q @ v.mT).softmax(-1)) @ v,
        3,
    ),
    "above the row's mean": (
        lambda q, k, v: attend((s := q @ k.mT).masked_fill(s < s.mean(-1, True), -math.inf), v),
        3,
    ),
    "NaN cleared late": (lambda q, k, v, bias: ((q @ k.mT).softmax(-1) * bias).nan_to_num() @ v, 2),
    "normalised over the queries": (normalised_over_queries, 2),
    "a blend with a map of positions": (blended, 2),
}


def beside(statistic, mask=causal):
    def function(x, kg, vg):
        scores = mask(x, repeated(kg))
        weights = scores.softmax(-1)
        return weights @ repeated(vg), statistic(scores, weights)

    return function


def logged_first(x, k, v):
    scores = causal(x, k)
    top = scores.detach().max()
    return attend(scores, v), top


def logged_without_gradients(x, k, v):
    scores = causal(x, k)
    out = attend(scores, v)
    with torch.no_grad():
        return out, scores.logsumexp(-1)


def unmasked(q, k):
    return q @ k.mT


def with_a_hidden_row(fill):
    return lambda q, k: causal(q, k, fill).masked_fill(torch.arange(70)[:, None] == 3, fill)


STATISTICS = {
    "largest logit": (beside(lambda s, p: s.detach().amax((-2, -1))), 1),
    "largest logit, before the softmax": (logged_first, 1),
    "under no_grad": (logged_without_gradients, 1),
    "z-loss": (beside(lambda s, p: s.logsumexp(-1).square().mean()), 1),
    "entropy": (beside(lambda s, p: -(p * p.clamp_min(1e-9).log()).sum(-1)), 1),
    "entropy by log_softmax": (beside(lambda s, p: (p * s.log_softmax(-1)).sum(), unmasked), 1),
    "entropy in bits": (beside(lambda s, p: -(p * (p + 1e-12).log2()).sum(-1).mean()), 1),
    "entropy by entr": (beside(lambda s, p: torch.special.entr(p).sum(-1), unmasked), 1),
    "entropy with a large floor": (beside(lambda s, p: (p * (p + 1e-3).log()).sum(-1)), 2),
    "entropy and the largest logit": (
        beside(lambda s, p: (torch.xlogy(p, p).sum(-1), s.amax(-1)), unmasked),
        1,
    ),
    "mean distance": (beside(lambda s, p: (p * torch.arange(70.0)).sum(-1).mean(-1)), 2),
    "weight of each key": (beside(lambda s, p: p.sum(-2)), 2),
    "over heads and queries": (beside(lambda s, p: p.mean((1, 2), keepdim=True)), 2),
    "over heads, and then queries": (beside(lambda s, p: p.mean(1).sum(0).sum(-2)), 2),
    "from the last queries": (beside(lambda s, p: p[:, :, -8:].sum(2)), 3),
    "a key's largest weight": (beside(lambda s, p: p.detach().amax(-2)), 2),
    "a count": (beside(lambda s, p: (p > 0.05).sum(-1)), 2),
    "mean square": (beside(lambda s, p: s.square().mean(), unmasked), 2),
    "of masked scores": (beside(lambda s, p: (s * torch.ones(70, 70).tril()).sum(-1), unmasked), 2),
    "two at once": (beside(lambda s, p: (s.logsumexp(-1), p.sum(-2))), 2),
    "a row of minima": (beside(lambda s, p: p.sum(-2), with_a_hidden_row(MINIMUM)), 2),
}
# Their floors count for nothing only up to some length, so any length takes a second pass.
NEED_FEW_KEYS = ("entropy", "entropy in bits")


def with_a_true_stabiliser(x, k, v):
    scores = causal(x, k)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights @ v / (weights.sum(-1, keepdim=True) + 1)


MAXIMA = {
    "of a row": (beside(lambda s, p: s.max(-1).values), 1),
    "of a key's scores": (beside(lambda s, p: s.amax(-2)), 2),
    "of a row's weights": (beside(lambda s, p: p.amax(-1)), 2),
    "with its place": (beside(lambda s, p: tuple(s.max(-1))), 1),
    "argmax": (beside(lambda s, p: s.argmax(-1, keepdim=True)), 1),
    "argmax of all": (beside(lambda s, p: s.argmax()), 1),
    "argmin over the queries": (beside(lambda s, p: s.argmin(-2), unmasked), 2),
    "argmax of the weights": (beside(lambda s, p: p.argmax(-1)), 2),
    "a stabiliser that does not cancel": (with_a_true_stabiliser, 1),
    "least magnitude": (beside(lambda s, p: s.abs().min(), unmasked), 2),
}
