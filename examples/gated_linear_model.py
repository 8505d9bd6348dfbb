"""Train a small gated linear attention model from the formula in its paper.

The formula builds a tensor of tokens x tokens x features. attnfuse never does: it carries a state.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import attnfuse

WORDS, WIDTH, HEADS = 32, 64, 2


def gated_linear_attention(q, k, v, log_gate):
    level, is_future = log_gate.cumsum(-2), torch.ones(q.shape[-2], q.shape[-2]).triu(1).bool()
    gap = (level[..., :, None, :] - level[..., None, :, :]).masked_fill(
        is_future[..., None], -torch.inf
    )
    return (q[..., :, None, :] * k[..., None, :, :] * gap.exp()).sum(-1) @ v


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WORDS))

    def forward(self, tokens):
        parts = self.project(self.embed(tokens)).unflatten(-1, (4, HEADS, -1))
        q, k, v, gate = parts.permute(2, 0, 3, 1, 4)
        out = gated_linear_attention(q, k, v, F.logsigmoid(gate))
        return self.head(out.transpose(1, 2).flatten(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--backend", default="attnfuse")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = Model()
    print(attnfuse.explain(model)(torch.randint(WORDS, (2, options.length))))
    run, optimiser = (
        torch.compile(model, backend=options.backend),
        torch.optim.Adam(model.parameters(), 0.01),
    )
    for step in range(options.steps):
        # The task is to name the token before, which only attention can see.
        tokens = torch.randint(WORDS, (2, options.length))
        loss = F.cross_entropy(run(tokens)[:, 1:].mT, tokens[:, :-1])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 10 == 0 or step == options.steps - 1:
            print(f"step {step:3}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
