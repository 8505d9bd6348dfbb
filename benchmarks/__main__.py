"""Run sections of the benchmark, and carry on past a failure."""

import argparse
import inspect
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import torch

import attnfuse  # noqa: F401  (a bare checkout has no entry point)
from benchmarks import (
    awkward,
    beyond,
    blocks,
    bound,
    costs,
    decode,
    encoders,
    generation,
    linear,
    llama_cpp,
    losses,
    machine,
    models,
    page,
    paged,
    prefill,
    runtimes,
    subquadratic,
)
from benchmarks.race import Row

SECTIONS: dict[str, tuple[str, Any]] = {
    "variants": ("Kinds of attention", prefill.kinds),
    "lengths": ("Lengths and head sizes", prefill.lengths),
    "bound": ("Skipping by a bound", bound.biases),
    "awkward": ("Awkward shapes", awkward.calls),
    "decode": ("Decode", decode.contiguous),
    "paged": ("Paged and mixed batches", paged.pages),
    "unfilled": ("Caches that are not full", decode.unfilled),
    "beyond": ("Beyond the softmax", beyond.prefill),
    "integers": ("Integer caches", beyond.quantised),
    "linear": ("Linear layers on a few rows", linear.layers),
    "losses": ("Losses", losses.training),
    "blocks": ("Blocks of queries", blocks.rows),
    "linear-time": ("Linear time", subquadratic.lengths),
    "sparse": ("The delta rule, and sparse attention", subquadratic.others),
    "training": ("Training", prefill.training),
    "models": ("Whole models", models.whole),
    "start": ("The first reply", generation.start),
    "generate": ("Tokens a second", generation.speed),
    "prompts": ("Prompts", generation.prompts),
    "encoders": ("Encoders", encoders.speed),
    "static": ("A step in a static cache", models.static),
    "batching": ("Continuous batching", models.batching),
    "memory": ("Memory", costs.memory),
    "fine-tuning": ("Fine-tuning", costs.fine_tuning),
    "overhead": ("The cost of a call", costs.overhead),
    "compile": ("Compile time", costs.compile_time),
}
_OPTIONAL = {  # their peers are installed apart
    "runtimes": ("ONNX Runtime and OpenVINO", runtimes.compilers),
    "llama.cpp": ("llama.cpp", llama_cpp.speed),
    "vllm-kernel": ("vLLM's kernel", runtimes.vllm),
}
_PLOTS = {"variants": page.plot, "lengths": page.plot, "linear-time": page.plot_times}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        help=f"of {', '.join(SECTIONS)} (the default), {', '.join(_OPTIONAL)}",
    )
    parser.add_argument("--rows", type=int, nargs="+", help="only these rows, counted from 0")
    parser.add_argument("--page", type=Path, help="a Markdown file whose sections to replace")
    parser.add_argument("--device", choices=("cpu", "cuda"))
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys() - _OPTIONAL.keys():
        parser.error(f"there is no section {unknown.pop()!r}")
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    warnings.filterwarnings("error", "attnfuse")  # a fallback must not be timed as a kernel
    if device == "cuda":
        torch.set_default_device(device)
    failures = [_run(key, device, options) for key in options.sections or SECTIONS]
    return int(any(failures))


def _run(key: str, device: str, options: argparse.Namespace) -> bool:
    (title, section), limits = (SECTIONS | _OPTIONAL)[key], machine.measure(device)
    rows: list[Row] = []
    lines, failed = [], False
    timed = inspect.isgeneratorfunction(section)
    for number, job in enumerate(section(limits) if timed else [lambda: section(limits)]):
        if options.rows is None or number in options.rows:
            torch.manual_seed(0)
            try:
                result = job()
            except Exception:
                traceback.print_exc()
                failed = True
                continue
            rows += [result] if timed else []
            lines = page.table(rows, limits) if timed else result
    if lines:
        method = " ".join(section.__doc__.split())
        parts = [f"## {title}", method, page.markdown(lines), str(limits)]
        print("", *parts, "", sep="\n\n", flush=True)
        if options.page and not failed:
            if key in _PLOTS:
                picture = options.page.with_name(f"{options.page.stem}-{key}.png")
                _PLOTS[key](rows, limits, picture)
                parts.insert(2, f"![{title}]({picture.name})")
            page.replace_section(options.page, key, "\n\n".join(parts))
    return failed


sys.exit(main())
