"""`make gpu`: the GPU tests, then the benchmark's main rows, within eight minutes."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys

# name: (the seconds that it may take, its arguments to Python)
_STEPS = {
    "tests": (240, "-m pytest -q -m gpu tests/kernels tests/test_backend.py tests/serving"),
    "prefill": (50, "-m benchmarks lengths --rows 8"),
    "decode": (50, "-m benchmarks decode paged --rows 0"),
    "variants": (80, "-m benchmarks variants --rows 4 5 6 7"),
    "training": (40, "-m benchmarks training --rows 0"),
}


def main() -> int:
    if importlib.util.find_spec("torch") is None:
        print(f"No GPU test was run: {sys.executable} has no PyTorch. Try `make gpu PYTHON=...`.")
        return 0
    import torch

    if not torch.cuda.is_available():
        print("There is no GPU that PyTorch can use, so no GPU test or benchmark was run.")
        return 0
    steps = dict(_STEPS)
    if importlib.util.find_spec("xdist") is not None:
        steps["tests"] = (steps["tests"][0], steps["tests"][1] + " -n 4")
    outcomes = {name: _run(seconds, line.split()) for name, (seconds, line) in steps.items()}
    print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    return int(any(outcome != "passed" for outcome in outcomes.values()))


def _run(seconds: int, arguments: list[str]) -> str:
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    child = subprocess.Popen([sys.executable, *arguments], env=environment, start_new_session=True)
    try:
        return "failed" if child.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return f"stopped after {seconds} s"
    finally:  # with its workers and compilers
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main())
