"""When the compiler runs, and what happens without one."""

import pytest

from tests.kernels import programs
from tests.kernels.cpu.workloads import CPU, write
from tests.kernels.programs import Shape


def run_unfused(reason):
    with pytest.warns(RuntimeWarning, match=f"{reason}.*install g\\+\\+") as caught:
        write()
        for keys in (70, 71):
            programs.causal(Shape(3, keys)).check(CPU)
    assert len(caught) == 2  # one for each program


def test_no_compiler(restart, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ATTNFUSE_CACHE_DIR", str(tmp_path / "empty"))
    run_unfused("no C\\+\\+ compiler")


def test_a_named_compiler_that_is_missing(restart, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    monkeypatch.setenv("ATTNFUSE_CACHE_DIR", str(tmp_path / "empty"))
    run_unfused("absent, which was not found")


@pytest.mark.parametrize(
    "script, reason",
    [("echo 'error: no licence' >&2; exit 3", "status 3: error: no licence"), ("", "not be built")],
    ids=["fails", "writes nothing"],
)
def test_a_broken_compiler_runs_once_a_kernel(
    restart, builds, monkeypatch, tmp_path, script, reason
):
    broken = tmp_path / "c++"
    broken.write_text(f"#!/bin/sh\n{script}\n")
    broken.chmod(0o700)
    monkeypatch.setenv("CXX", str(broken))
    run_unfused(reason)
    assert len(builds) == len(set(builds)) == 2


def test_one_binary_serves_every_length(builds):
    programs.causal(Shape(5, 70)).check(CPU)
    builds.clear()
    for queries, keys, batch in ((1, 1, 1), (1, 2, 3), (1, 64, 1), (2, 65, 2), (100, 300, 1)):
        programs.causal(Shape(queries, keys, batch)).check(CPU)
    assert not builds
