"""The `attnfuse` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import attnfuse


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        from attnfuse.hf import loading

        model = loading.load(options.model, options.attention, options.dtype, options.device)
        inputs = loading.example_inputs(model, options.batch, options.length)
    except (ImportError, OSError, ValueError) as error:
        print(f"attnfuse: cannot run {options.model!r}: {error}", file=sys.stderr)
        return 2
    with torch.no_grad():
        report = attnfuse.explain(model, dump_to=options.dump, timed=options.time)(**inputs)
    print(report)
    unfused = report.errors or any(site.is_attention for site in report.left_alone)
    return int(options.strict and bool(unfused))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="attnfuse", description=attnfuse.__doc__)
    parser.add_argument("--version", action="version", version=f"attnfuse {attnfuse.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    explain = commands.add_parser("explain", help="report on one forward pass of a model")
    explain.add_argument("model", help="a Hugging Face name, or a folder")
    explain.add_argument("--attention", choices=("eager", "sdpa"), default="eager")
    explain.add_argument("--batch", type=_positive, default=1)
    explain.add_argument("--length", type=_positive, default=256, help="tokens in each sequence")
    explain.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    explain.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    explain.add_argument(
        "--dump", type=Path, metavar="DIR", help="write graphs, kernels and a page"
    )
    explain.add_argument("--time", action="store_true", help="time each site beside eager")
    explain.add_argument(
        "--strict", action="store_true", help="exit with 1 if attention is unfused"
    )
    return parser
