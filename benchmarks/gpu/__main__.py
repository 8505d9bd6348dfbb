"""Check, time and tune the Triton kernels on a GPU. It installs and downloads nothing."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from benchmarks.gpu.jobs import Pool

STEPS = ("check", "speed", "tune")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"of {', '.join(STEPS)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("build/gpu"), help="the results' folder")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--only", default="", help="a regular expression for the jobs' names")
    parser.add_argument(
        "--rehearse", action="store_true", help="in the interpreter, at small sizes"
    )
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"there is no step {unknown.pop()!r}")
    if importlib.util.find_spec("torch") is None:
        print(f"No GPU test was run: {sys.executable} has no PyTorch. Try `make gpu PYTHON=...`.")
        return 0
    os.environ |= {"ATTNFUSE_KERNEL": "triton", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the jobs are parallel already
    if options.rehearse:
        os.environ |= {"ATTNFUSE_REHEARSAL": "1", "TRITON_INTERPRET": "1"}
    elif not importlib.import_module("torch").cuda.is_available():
        print("There is no GPU that PyTorch can use, so no GPU test or benchmark was run.")
        return 0
    failures = 0
    for step in options.steps or STEPS:
        pool = Pool(step, options.out.resolve(), options.jobs, options.only)
        importlib.import_module(f"benchmarks.gpu.{step}").direct(pool)
        failures += sum("error" in result for result in pool.results.values())
    return int(failures > 0)


sys.exit(main())
