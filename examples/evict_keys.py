"""A small model keeps only its most-attended keys after a prompt, in plain PyTorch.

Eager needs the whole matrix of weights for that. Under attnfuse it is never made.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import attnfuse

HEADS, SIZE, RECENT = 4, 32, 32


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(HEADS * SIZE, 3 * HEADS * SIZE)
        self.out = nn.Linear(HEADS * SIZE, HEADS * SIZE)

    def project(self, x):
        return (
            self.qkv(F.rms_norm(x, x.shape[-1:]))
            .unflatten(-1, (3, HEADS, SIZE))
            .permute(2, 0, 3, 1, 4)
        )

    def prefill(self, x, budget):
        q, k, v = self.project(x)
        position = torch.arange(x.shape[1], device=x.device)
        scores = (q @ k.mT * SIZE**-0.5).masked_fill(position > position[:, None], -torch.inf)
        weights = scores.softmax(-1)
        received = weights.sum(-2) / (len(position) - position)  # by each query that can see it
        received[..., -RECENT:] = torch.inf
        kept = received.topk(budget).indices.sort().values[..., None].expand(-1, -1, -1, SIZE)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x, (k.gather(2, kept), v.gather(2, kept))

    def step(self, x, cache):
        q, *new = self.project(x)
        k, v = (torch.cat(pair, 2) for pair in zip(cache, new))
        return x + self.out(((q @ k.mT * SIZE**-0.5).softmax(-1) @ v).transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(2))

    def forward(self, prompt, token, budget):
        for layer in self.layers:
            prompt, cache = layer.prefill(prompt, budget)
            token = layer.step(token, cache)
        return token


def peak_mib(call):
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    return changes.cumsum(0).max().item() / 2**20


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=4096, help="of the prompt")
    parser.add_argument("--budget", type=int, default=256, help="keys that each head keeps")
    options = parser.parse_args()
    if not RECENT <= options.budget <= options.length:
        parser.error(f"--budget must lie between {RECENT} and --length")
    torch.manual_seed(0)
    model = Model()
    args = (
        torch.randn(1, options.length, HEADS * SIZE),
        torch.randn(1, 1, HEADS * SIZE),
        options.budget,
    )
    print(attnfuse.explain(model)(*args))
    fused = torch.compile(model, backend="attnfuse_eager", options={"strict": True})
    print(f"largest difference from eager: {(fused(*args) - model(*args)).abs().max():.1e}")
    ours, eager = (peak_mib(lambda run=run: run(*args)) for run in (fused, model))
    print(f"peak memory: {ours:.0f} MiB fused, {eager:.0f} MiB in eager")


if __name__ == "__main__":
    main()
