"""Attention that is left alone is counted, gets its true reason, and fails strict mode."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import attnfuse

MIX, PREDICT, ROUTE = nn.Linear(4, 4), nn.Linear(16, 40).double(), nn.Linear(16, 4).double()


def across_heads(x):
    return MIX(x.movedim(1, -1)).movedim(-1, 1)


def relative_values(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v + torch.einsum("bhij,ijd->bhid", weights, v[0, 0].expand(40, 40, 16))


def weight_of_each_key_in_a_step(q, k, v):
    weights = (q[:, :, :1] @ k.mT).softmax(-1)
    return weights @ v, weights.sum(-2)


class Storing(nn.Module):
    def forward(self, q, k, v):
        weights = (q @ k.mT).softmax(-1)
        self.last_map = weights.detach()
        return weights @ v


ATTENTION = {
    "no rule for `sin`": lambda q, k, v: (q @ k.mT).sin() @ v,
    "float64": lambda q, k, v: (q.double() @ k.double().mT).sigmoid() @ v.double(),
    "as in talking heads": lambda q, k, v: across_heads(across_heads(q @ k.mT).softmax(-1)) @ v,
    "mixed across heads": lambda q, k, v: across_heads((q @ k.mT).softmax(-1)) @ v,
    "a linear layer predicts": lambda q, k, v: PREDICT(q.double()).softmax(-1) @ v.double(),
    "`einsum` also needs the weights": relative_values,
    "each weight of a single query": weight_of_each_key_in_a_step,
    "each weight of a single key": lambda q, k, v: (
        (p := (q @ k[:, :, :1].mT).softmax(-1)) @ v[:, :, :1],
        p.square().sum(-1),
    ),
    "come from `cdist`": lambda q, k, v: torch.cdist(q, k, p=1).neg().softmax(-1) @ v,
    "leave the graph": lambda q, k, v: ((weights := (q @ k.mT).exp()) @ v, weights),
    "no rule for `cos`": lambda q, k, v: flex_attention(q, k, v, lambda s, *point: s.cos()),
    "computes in torch.float64": lambda *args: flex_attention(*(x.double() for x in args)),
    "stored in the attribute `last_map`": Storing(),
}


def qkv():
    return [torch.randn(2, 4, 40, 16) for _ in "qkv"]


@pytest.mark.parametrize("words", ATTENTION)
@torch.no_grad()
def test_attention_gets_its_reason(words):
    report = attnfuse.explain(ATTENTION[words])(*qkv())
    (site,) = report.left_alone
    assert words in site.reason and report.headline == "0 of 1 attention sites fused"
    with pytest.raises(Exception, match="attention is not fused"):
        torch.compile(ATTENTION[words], backend="attnfuse_eager", options={"strict": True})(*qkv())


def test_a_router_that_weighs_its_experts_is_still_a_router():
    def mixture(x):
        experts = torch.stack([F.gelu(x * n) for n in range(4)], -2)
        return (ROUTE(x).softmax(-1)[..., None, :] @ experts).squeeze(-2)

    (site,) = attnfuse.explain(mixture)(qkv()[0].double()).left_alone
    assert "router" in site.reason and not site.is_attention


@torch.no_grad()
def test_the_argument_that_lets_a_transformer_compile_is_named():
    model, x = nn.Transformer(16, 2, 1, 1, 32, batch_first=True).eval(), torch.randn(2, 9, 16)
    mask = model.generate_square_subsequent_mask(9)
    left = attnfuse.explain(model)(x, x, tgt_mask=mask).left_alone
    assert left and all("tgt_is_causal" in site.advice for site in left)
    assert not attnfuse.explain(model)(x, x, tgt_mask=mask, tgt_is_causal=True).left_alone


def with_a_decay_for_each_feature(q, k, v):
    gap = (k.cumsum(-2)[..., :, None, :] - k.cumsum(-2)[..., None, :, :]).clamp(max=0)
    return (q[..., :, None, :] * k[..., None, :, :] * gap.exp()).sum(-1) @ v


def along_edges(q, k, v):
    source, target = torch.arange(60) % 20, torch.arange(60) // 3
    weights = (q[:, target] * k[:, source]).sum(-1, keepdim=True).exp()
    total = torch.zeros_like(q[..., :1]).index_add(1, target, weights)
    return torch.zeros_like(v).index_add(1, target, weights * v[:, source]) / total


@pytest.mark.parametrize(
    "function, words", [(with_a_decay_for_each_feature, "each feature"), (along_edges, "edges")]
)
def test_attention_with_no_matrix_product_is_listed(function, words):
    (site,) = attnfuse.explain(function)(*torch.randn(3, 2, 20, 16)).left_alone
    assert site.is_attention and words in site.reason


def test_a_mixer_of_residual_streams_is_not_attention():
    def function(streams, logits):
        return logits.softmax(-1) @ streams

    report = attnfuse.explain(function)(torch.randn(50, 4, 16), torch.randn(50, 4, 4))
    assert [site.is_attention for site in report.left_alone] == [False]


@pytest.mark.parametrize("bias, size", [(torch.sin, 4 * 40 * 40), (torch.abs, 0)])
def test_a_table_that_is_still_built_is_shown(bias, size):
    def function(q, k, v):
        position = torch.arange(40.0)
        return (q @ k.mT + bias(position - position[:, None])).softmax(-1) @ v

    report = attnfuse.explain(function)(*torch.randn(3, 2, 40, 16))
    assert [site.table_bytes for site in report.sites] == [size]
    assert ("table" in report.headline) == bool(size)
