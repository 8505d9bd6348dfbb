"""Every instruction set: natively where this CPU has it, and NEON in an emulator."""

import shutil

import pytest

from attnfuse.kernels.cpu import isa
from tests.kernels.cpu import emulator, soft_bf16, workloads


@pytest.mark.parametrize(
    "workload", [workloads.essentials, pytest.param(workloads.odd_shapes, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", isa.supported())
def test_natively(restart, monkeypatch, name, workload):
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", name)
    workload()


@pytest.mark.slow
@pytest.mark.skipif(not soft_bf16.AVAILABLE, reason="needs AVX-512 VBMI without bf16")
def test_bf16_instructions_in_software(restart, monkeypatch, tmp_path):
    soft_bf16.install(monkeypatch, tmp_path)
    workloads.odd_shapes()


def test_one_that_this_cpu_lacks_is_refused(restart, monkeypatch):
    lacking = next(name for name in isa.INSTRUCTION_SETS if name not in isa.supported())
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", lacking)
    with pytest.raises(ValueError, match=r"must be one of .*portable"):
        workloads.write()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
@pytest.mark.parametrize("name", isa.supported())
def test_built_by_clang(restart, monkeypatch, name):
    monkeypatch.setenv("CXX", "clang++")
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", name)
    workloads.essentials()


@pytest.mark.slow
@pytest.mark.skipif(not emulator.AVAILABLE, reason="needs qemu-user and g++-aarch64-linux-gnu")
def test_neon(restart, monkeypatch, tmp_path):
    emulator.install(monkeypatch, tmp_path)
    workloads.odd_shapes()
