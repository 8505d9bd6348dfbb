"""The compiled kernels run on the simulated GPU, in one process for each architecture."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulated_gpu import CAPABILITY, environment

pytestmark = pytest.mark.skipif(
    bool(CAPABILITY) or sys.platform != "linux" or not importlib.util.find_spec("triton"),
    reason="the simulator needs Linux and Triton, and does not start another",
)
KERNELS = "tests/kernels/triton/test_gpu.py"
REDUCTIONS = "tests/passes/recognise/test_beyond.py"
FAULTS = "tests/simulated_gpu/test_planted_faults.py"
# `make test-cuda` runs all of KERNELS. Between them these reach each kernel, and TMA on sm_90.
ATTENTION = ["bf16", "f32", "window", "minimum", "paged", "paged-decode", "fp8-decode", "ragged"]
GRADIENTS = ["ungrouped", "sinks", "table"]
SAMPLE = [
    *(f"{KERNELS}::test_attention[{name}]" for name in ATTENTION),
    *(f"{KERNELS}::test_gradients_match[{name}]" for name in GRADIENTS),
    f"{KERNELS}::test_casts[torch.float8_e4m3fn]",
    f"{KERNELS}::test_negative_integers_are_divided_as_in_python",
    f"{KERNELS}::test_a_step_writes_the_cache_and_attends",
    f"{REDUCTIONS}::test_equal_maxima_share_their_gradient_as_in_eager[triton-max]",
    f"{REDUCTIONS}::test_it_trains_on_each_kernel[triton-entropy]",
    "tests/runtime/test_recurrence.py::test_the_delta_rule_trains_on_each_kernel[triton-5]",
    "tests/passes/blocks/test_losses.py::test_a_loss_trains_on_each_kernel[triton]",
]


def simulate(capability, *arguments):
    command = [sys.executable, "-m", "tests.simulated_gpu", str(capability), *arguments]
    done = subprocess.run(command, cwd=environment.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    return done.stdout


def passed(capability, *tests):
    report = simulate(capability, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests)
    return int(re.search(r"(\d+) passed", report)[1])


@pytest.mark.parametrize("capability", [80, 90])
def test_compiled_kernels_are_right(capability):
    assert passed(capability, *SAMPLE) == len(SAMPLE)


def test_planted_faults_are_found():
    assert passed(80, FAULTS) >= 18  # the others need a CUDA build


def test_a_first_call_finds_a_miscompile():
    assert passed(80, "tests/simulated_gpu/test_first_call.py") >= 9


def test_simulated_binaries_never_reach_a_real_cache(monkeypatch, tmp_path):
    for name in (*environment.CACHES, "TRITON_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    assert passed(80, f"{KERNELS}::test_casts[torch.bfloat16]") == 1
    assert not list(tmp_path.iterdir())
    assert list(Path(environment.variables(80)["TRITON_CACHE_DIR"]).glob("*/write.cubin"))
