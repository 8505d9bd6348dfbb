"""One forward pass of a real model three ways: eager attention, SDPA, and attnfuse."""

import argparse
import ctypes
import functools
import re
import resource
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

import attnfuse

FILLER = "The harbour was quiet that morning, and the boats lay still at their moorings. "
QUESTION = "The key to the lighthouse is under the blue stone. The key is under the"


def peak_memory(run, device):
    """The result of `run`, and how far it raised the memory in use, in bytes."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), run()
        return result, torch.cuda.max_memory_allocated() - before
    with suppress(AttributeError):  # glibc keeps freed memory, which would hide new allocations
        ctypes.CDLL(None).malloc_trim(0)
    before = peak = _resident()
    done = threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, _resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = run()
    finally:
        done.set()
        watcher.join()
    return result, max(peak, _resident()) - before


def _resident():
    status = Path("/proc/self/status")
    if not status.exists():  # macOS has only the high-water mark
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", status.read_text())[1])


@contextmanager
def progress(doing):
    start, done = time.perf_counter(), threading.Event()

    def tick():
        while not done.wait(2):
            print(".", end="", file=sys.stderr, flush=True)

    print(doing, end=" ", file=sys.stderr, flush=True)
    threading.Thread(target=tick, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        print(f" {time.perf_counter() - start:.0f} s", file=sys.stderr)


@torch.no_grad()
def main():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4096)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    print(f"Loading {options.model}", file=sys.stderr)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    load = functools.partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    eager, sdpa = (load(options.model, attn_implementation=a).to(device) for a in ("eager", "sdpa"))
    ids = tokenizer(FILLER * (options.tokens // 8) + QUESTION, return_tensors="pt", verbose=False)
    inputs = {"input_ids": ids.input_ids[:, -options.tokens :].to(device), "use_cache": False}

    def next_logits(model):
        return model(**inputs, logits_to_keep=1).logits[0, -1].cpu()

    with progress("Looking for attention"):
        report = attnfuse.explain(eager)(**inputs, logits_to_keep=1)
    print(f"\n{report}\n")
    ours = torch.compile(eager, backend="attnfuse")
    with progress("Compiling"):
        next_logits(ours)

    results = {}
    for name, model in (("eager", eager), ("SDPA", sdpa), ("attnfuse", ours)):
        with progress(f"Running {name}"):
            _, memory = peak_memory(functools.partial(next_logits, model), device)
            start = time.perf_counter()
            results[name] = next_logits(model), time.perf_counter() - start, memory

    print(f'\n{options.tokens:,} tokens on {device}, ending in "{QUESTION}"\n')
    print(f"{'':10}{'next word':12}{'time':>10}{'peak memory':>14}{'logits off eager by':>22}")
    for name, (logits, seconds, memory) in results.items():
        word, error = tokenizer.decode(logits.argmax()), (logits - results["eager"][0]).abs().max()
        print(f"{name:10}{word!r:12}{seconds:>8.2f} s{memory / 2**20:>10,.0f} MiB{error:>22.1e}")
    torch.testing.assert_close(results["attnfuse"][0], results["eager"][0], rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    main()
