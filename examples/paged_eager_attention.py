"""Attention over a flat pool of token slots, as continuous batching spells it in plain PyTorch.

Compiled, each layer is one in-place KV update and one attention op that reads the pool in place.
"""

import torch

import attnfuse

HEADS, KV_HEADS, HEAD_SIZE, SLOTS, WINDOW = 8, 2, 32, 4096, 16
LAYER_TYPES = ("full", "sliding")
NEW_TOKEN = -1  # in a sliding layer's read index: this key is not in the pool yet


def repeat_kv(x):
    _, heads, length, size = x.shape
    return x[:, :, None].expand(1, heads, HEADS // heads, length, size).reshape(1, -1, length, size)


def exchange(cache, new, write_index, read_index, layer_type):
    """Store the new tokens, and return every request's whole context."""
    if layer_type == "full":
        cache.index_copy_(0, write_index, new)
        return cache.index_select(0, read_index)
    context = cache.index_select(0, read_index.clamp(min=0))
    context.masked_scatter_((read_index == NEW_TOKEN)[:, None, None], new)
    cache.index_copy_(0, write_index, new)
    return context


def attention(q, k, v, mask, sinks):
    k, v = (repeat_kv(x.transpose(0, 1)[None]) for x in (k, v))
    scores = q @ k.transpose(2, 3) * HEAD_SIZE**-0.5 + mask
    scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(1, -1, q.shape[2], 1)], dim=-1)
    scores = scores - scores.max(dim=-1, keepdim=True).values
    weights = scores.softmax(-1, dtype=torch.float32).to(q.dtype)[..., :-1]
    return (weights @ v).transpose(1, 2).contiguous(), weights


def step(x, pool, sinks, write_index, read_index, masks):
    """`x` is [tokens, heads, head size], and `pool` is [layers, 2, slots, KV heads, head size]."""
    for layer, layer_type in enumerate(LAYER_TYPES):
        indices = write_index, read_index[layer_type], layer_type
        k = exchange(pool[layer, 0], x[:, :KV_HEADS].sin(), *indices)
        v = exchange(pool[layer, 1], x[:, KV_HEADS : 2 * KV_HEADS].cos(), *indices)
        out, _ = attention(x.transpose(0, 1)[None], k, v, masks[layer_type], sinks)
        x = x + out[0]
    return x


def make_batch(requests=((90, 1), (0, 20), (200, 7))):
    """Each request is (tokens cached, new tokens)."""
    lengths = torch.tensor([cached + new for cached, new in requests])
    owner = torch.arange(len(requests)).repeat_interleave(lengths)
    position = torch.cat([torch.arange(length) for length in lengths])
    is_new = position >= torch.tensor(requests)[owner, 0]
    slots = torch.randperm(SLOTS)[: len(owner)]
    age = position[is_new, None] - position
    seen = (owner[is_new, None] == owner) & (age >= 0)
    hidden = torch.finfo(torch.float32).min
    return (
        torch.randn(int(is_new.sum()), HEADS, HEAD_SIZE),
        torch.randn(len(LAYER_TYPES), 2, SLOTS, KV_HEADS, HEAD_SIZE),
        torch.randn(HEADS),
        slots[is_new],
        {"full": slots, "sliding": slots.masked_fill(is_new, NEW_TOKEN)},
        {"full": ~seen * hidden, "sliding": ~(seen & (age < WINDOW)) * hidden},
    )


if __name__ == "__main__":
    print(attnfuse.explain(step)(*make_batch()))
