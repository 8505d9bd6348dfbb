"""An inference module that writes its caches by slices, with keys in a five-dimensional layout.

Compiled, the write and the read happen in place, and the moving position compiles only once.
"""

import math

import torch
from torch import nn

import attnfuse


class Attention(nn.Module):
    def __init__(self, heads=8, kv_heads=2, head_size=32, max_batch=4, max_length=2048):
        super().__init__()
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.project = nn.Linear(heads * head_size, (heads + 2 * kv_heads) * head_size)
        self.k_cache = torch.zeros(max_batch, kv_heads, head_size // 8, max_length, 8)
        self.v_cache = torch.zeros(max_batch, kv_heads, max_length, head_size)
        rates = 1e4 ** -torch.linspace(0, 1, head_size // 2)
        angles = torch.arange(max_length)[:, None, None] * rates
        self.turns = torch.polar(torch.ones_like(angles), angles)
        self.start_pos = 0

    def rotate(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2).contiguous())
        turns = self.turns[self.start_pos : self.start_pos + x.shape[1]]
        return torch.view_as_real(pairs * turns).flatten(3).type_as(x)

    def forward(self, x, mask=None):
        batch, length, _ = x.shape
        start, stop = self.start_pos, self.start_pos + length
        qkv = self.project(x).view(batch, length, -1, self.head_size)
        q, k = (
            self.rotate(qkv[:, :, : self.heads]),
            self.rotate(qkv[:, :, self.heads : -self.kv_heads]),
        )
        v = qkv[:, :, -self.kv_heads :]

        self.k_cache, self.v_cache = self.k_cache.to(q), self.v_cache.to(q)
        self.k_cache[:batch, :, :, start:stop] = k.unflatten(-1, (-1, 8)).permute(0, 2, 3, 1, 4)
        self.v_cache[:batch, :, start:stop] = v.transpose(1, 2)
        if length == 1:
            k = self.k_cache[:batch, :, :, :stop].permute(0, 3, 1, 2, 4).flatten(3)
            v = self.v_cache[:batch, :, :stop].transpose(1, 2)
        self.start_pos = stop

        k, v = (t.repeat_interleave(self.heads // self.kv_heads, dim=2) for t in (k, v))
        scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / math.sqrt(self.head_size)
        if mask is not None:
            scores = scores + mask
        weights = scores.float().softmax(-1).type_as(q)
        return (weights @ v.transpose(1, 2)).transpose(1, 2).reshape(batch, length, -1)


@torch.no_grad()
def decode(attention, prompt, steps):
    length = prompt.shape[1]
    outputs = [attention(prompt, torch.full((length, length), -math.inf).triu(1))]
    for _ in range(steps):
        outputs.append(attention(outputs[-1][:, -1:].clone()))
    return torch.cat(outputs, dim=1)


if __name__ == "__main__":
    module = Attention()
    decode(torch.compile(module, backend="attnfuse"), torch.randn(2, 12, 256), steps=20)
    with torch.no_grad():
        print(attnfuse.explain(module)(torch.randn(2, 1, 256)))
