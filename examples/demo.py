"""A real model writes one reply three ways: stock, with attnfuse by name, and after `enable`."""

import argparse
import os
import statistics
import sys
import time
import warnings
from itertools import pairwise

import torch

import attnfuse

QUESTION = "Why is the sky blue?"


class Stopwatch:
    """A streamer for `generate` that notes when the prompt and each new token came."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass

    @property
    def steps(self):
        return [later - earlier for earlier, later in pairwise(self.times[1:])]


def main():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--dtype", default="auto", choices=("auto", "bfloat16", "float32"))
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error("--tokens must be at least 2")
    device = "cuda" if torch.cuda.is_available() else "cpu"

    warnings.filterwarnings("error", "attnfuse")  # a fallback must not pass for the kernels
    enable = attnfuse.hf.enable  # loading `attnfuse.hf` also registers the name
    tokenizer, text = AutoTokenizer.from_pretrained(options.model), QUESTION
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(text, return_tensors="pt").to(device)
    length = {"max_new_tokens": options.tokens, "min_new_tokens": options.tokens}

    results = {}
    for way in ("stock", "by name", "enable"):
        print(f"Running {way}", file=sys.stderr)
        attention = "attnfuse" if way == "by name" else None
        model = AutoModelForCausalLM.from_pretrained(
            options.model, attn_implementation=attention, dtype=options.dtype
        ).to(device)
        start, watch = time.perf_counter(), Stopwatch()
        if way == "enable":
            enable(model, options={"strict": True})
        tokens = model.generate(**inputs, **length, do_sample=False, streamer=watch)[0].tolist()
        results[way] = tokens, time.perf_counter() - start, 1 / statistics.median(watch.steps)

    expected, _, stock_rate = results["stock"]
    print(f"\n{QUESTION}\n{tokenizer.decode(expected[-options.tokens :])}\n")
    print(f"{'on ' + device:10}{'first reply':>14}{'tokens a second':>18}{'over stock':>13}")
    for way, (_, wait, rate) in results.items():
        print(f"{way:10}{wait:>12.1f} s{rate:>18.1f}{rate / stock_rate:>12.2f}x")
    replies = zip(*(tokens[-options.tokens :] for tokens, _, _ in results.values()))
    shared = next((n for n, tokens in enumerate(replies) if len(set(tokens)) > 1), None)
    if shared is not None and model.dtype == torch.float32:
        sys.exit("The replies differ.")
    kernels = os.environ.get("ATTNFUSE_KERNEL") or {"cpu": "C++", "cuda": "Triton"}[device]
    print(f"\nBy name and after `enable`, attention ran on the {kernels} kernels.")
    if shared is None:
        print("All three wrote the same tokens.")
    else:
        print(f"The replies part after {shared} tokens, since rounding decides near ties.")
        print("With `--dtype float32`, all three write the same tokens.")
    print("A second run finds the kernels on disk.")


if __name__ == "__main__":
    main()
