"""Fine-tune a language model with and without attnfuse, and plot the two loss curves.

python examples/finetune.py [MODEL] [--text FILE] [--plot loss.png]
"""

import argparse
import copy
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def train(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses = []
    for step, ids in enumerate(batches, 1):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"  step {step:2}: loss {losses[-1]:.4f}", flush=True)
    return losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="what to learn")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8")).input_ids)
    if len(ids) < options.length:
        parser.error(f"{options.text} has {len(ids)} tokens, fewer than --length")
    starts = torch.randint(len(ids) - options.length + 1, (options.steps,))
    batches = [ids[None, start : start + options.length].clone() for start in starts]
    # It loads in eval mode, which keeps dropout off, so that the curves can be compared.
    model = AutoModelForCausalLM.from_pretrained(
        options.model, attn_implementation="eager", dtype=torch.float32
    )
    compiled = torch.compile(copy.deepcopy(model), backend="attnfuse", options={"strict": True})

    curves = {}
    for name, contender, style in (("eager", model, "-"), ("attnfuse", compiled, "o")):
        print(name)
        curves[name] = torch.tensor(train(contender, batches))
        plt.plot(range(1, options.steps + 1), curves[name], style, label=name)
    plt.gca().set(xlabel="step", ylabel="loss")
    plt.legend()
    plt.savefig(options.plot)
    print(f"largest difference: {(curves['eager'] - curves['attnfuse']).abs().max():.2e}")


if __name__ == "__main__":
    main()
