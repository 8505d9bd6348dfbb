"""The figures of `python -m benchmarks.proxies` that are counts."""

import json
import os
import subprocess
import sys

import pytest

# Instructions a score, and waits on wgmma in each loop. The soft cap's tanh takes 13.
LIMITS = {"forward": (10, 1), "soft cap": (23, 1), "backward": (30, 2)}


@pytest.mark.slow
def test_the_kernels_stay_lean(pytestconfig):
    shown = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.proxies"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    figures = json.loads(shown.splitlines()[-1])
    for name, (instructions, waits) in LIMITS.items():
        assert sum(loop["instructions"] for loop in figures[name]) <= instructions, name
        for loop in figures[name]:
            assert (loop["spilled"], loop["stages"], loop["waits"]) == (0, 3, waits), name
    assert figures["programs"] <= 2
    assert figures["binaries"] <= 8
    assert figures["kvcache launches"] <= 4  # the last joins the splits of the keys
