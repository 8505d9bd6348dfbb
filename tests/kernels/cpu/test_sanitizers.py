"""Ragged and odd shapes under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import shutil
import subprocess

import pytest

from attnfuse.kernels.cpu import isa
from tests.kernels.cpu import workloads

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")]

# One for each width of vector.
WIDTHS = {isa.INSTRUCTION_SETS[name].lanes: name for name in reversed(isa.supported())}


def library(name):
    path = subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
    if not os.path.isabs(path):
        pytest.skip(f"needs {name}")
    return path


@pytest.mark.parametrize("name", WIDTHS.values())
def test_odd_shapes(name):
    process = workloads.start(
        workloads.odd_shapes,
        ATTNFUSE_CPU_ISA=name,
        CXX="g++ -fsanitize=address,undefined -fno-sanitize-recover=all",
        # The sanitizer must find the C++ runtime when it starts, or PyTorch's exceptions crash it.
        LD_PRELOAD=f"{library('libasan.so')} {library('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0",
        OMP_NUM_THREADS="3",
    )
    workloads.finish(process)
