"""Keys and values that arrive in chunks, with each group of query heads folded into rows.

Compiled, it is one op that reads the chunks where they lie.
"""

import torch

import attnfuse


def rms_norm(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight).type_as(x)


def append_attention(q, k, v, past_k, past_v, mask=None, norm_weights=None):
    """`q` is [batch, heads, queries, head size]; `past_k` and `past_v` are lists of chunks."""
    if norm_weights is not None:
        q, k = rms_norm(q, norm_weights[0]), rms_norm(k, norm_weights[1])
    k, v = torch.cat([*past_k, k], dim=2), torch.cat([*past_v, v], dim=2)
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    scores = q.reshape(batch, kv_heads, -1, size) @ k.transpose(2, 3) * size**-0.5
    scores = scores.reshape(batch, heads, queries, keys)
    if mask is not None:
        scores = scores + (mask[:, None] if mask.ndim == 3 else mask)
    weights = scores.softmax(-1).reshape(batch, kv_heads, -1, keys)
    return (weights @ v).reshape(batch, heads, queries, size)


def make_inputs(chunks=(300, 77), queries=5, mask_shape=()):
    past_k, past_v = ([torch.randn(2, 2, n, 32) for n in chunks] for _ in "kv")
    q, k, v = (torch.randn(2, heads, queries, 32) for heads in (8, 2, 2))
    mask = torch.full((*mask_shape, queries, sum(chunks) + queries), -torch.inf)
    return q, k, v, past_k, past_v, mask.triu(sum(chunks) + 1), torch.rand(2, 32)


if __name__ == "__main__":
    print(attnfuse.explain(append_attention)(*make_inputs()))
