"""What Triton's compiler makes of the kernels, for GPUs that need not be there."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.kernels.triton.jobs import BEYOND, POINTWISE, TABLE, VARIED

# The most that one program may use. The sm_86 table also serves sm_89 and sm_120.
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_90": 227, "sm_100": 227, "gfx942": 64}
SAMPLE = ("prefill-128", "paged-prefill", "paged-decode", "prefill-f32-64", "summary", "update")
slow = pytest.mark.slow


@cache
def compiled(architecture, names):
    """Each job's binaries. This process may be interpreting, so another one compiles."""
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.triton.ahead_of_time", architecture, *names],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    jobs = {name: found for x in done.stdout.splitlines() for name, found in json.loads(x).items()}
    assert tuple(jobs) == names and all(jobs.values())
    return jobs


def faults(architecture, jobs, may_spill=False):
    for name, binaries in jobs.items():
        for binary in binaries:
            what = f"{binary['kernel']} of {name}"
            if binary["shared"] > SHARED_KIB[architecture] * 1024:
                yield f"{what} needs {binary['shared']} bytes of shared memory"
            if binary["spilled"] and not may_spill:
                yield f"{what} spills {binary['spilled']} bytes"
            if binary["tf32"]:
                yield f"{what} multiplies in tf32"


def assert_flash(binaries):
    """Hopper's matrix instructions, with both K and V fetched ahead of their use."""
    assert binaries[-1]["kernel"] == "attend"
    assert binaries[-1]["wgmma"]
    assert binaries[-1]["pipelined"] >= 2


def test_a_sample_fits_sm_90():
    assert not list(faults("sm_90", compiled("sm_90", SAMPLE)))


@pytest.mark.parametrize("name", ["prefill-128", "paged-prefill"])
def test_prefill_uses_wgmma_and_pipelined_loads(name):
    assert_flash(compiled("sm_90", SAMPLE)[name])
    assert compiled("sm_90", SAMPLE)[name][-1]["tma"] == (name == "prefill-128")


@pytest.mark.parametrize("name", ["paged-decode", "update"])
def test_indices_are_asserted_first(name):
    first, *rest = compiled("sm_90", SAMPLE)[name]
    assert first["asserts"]
    assert rest and not any(binary["asserts"] for binary in rest)


@slow
@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_every_entry_of_the_table_fits(architecture):
    jobs = compiled(architecture, (*TABLE, *POINTWISE))
    assert not list(faults(architecture, jobs))
    assert not any(binary["atomics"] for binaries in jobs.values() for binary in binaries)
    assert {binary["kernel"] for binaries in jobs.values() for binary in binaries} == {
        *("attend", "merge", "row_gradients", "key_gradients"),
        *("summarise", "verify", "write"),
    }


@slow
@pytest.mark.parametrize("size", [64, 256])
def test_other_head_sizes_use_wgmma_and_pipelined_loads(size):
    assert_flash(compiled("sm_90", (*TABLE, *POINTWISE))[f"prefill-{size}"])


@slow
def test_variants_compile_for_sm_90():
    """A score program takes registers of its own, which no table can allow for."""
    assert not list(faults("sm_90", compiled("sm_90", tuple(VARIED)), may_spill=True))


@slow
def test_no_softmax_no_values_and_integer_caches_compile_for_sm_90():
    assert not list(faults("sm_90", compiled("sm_90", tuple(BEYOND)), may_spill=True))
