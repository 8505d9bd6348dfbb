"""The folder of built kernels survives damage, and trusts nothing that others can change."""

import errno
import multiprocessing
import os
import shutil
import stat
import tempfile

import pytest

import attnfuse
from attnfuse.kernels import cache
from attnfuse.kernels.cpu import compiler, isa
from tests.kernels import programs
from tests.kernels.cpu.workloads import CPU, write

pytestmark = pytest.mark.filterwarnings("error:attnfuse")


@pytest.fixture
def folder(tmp_path, monkeypatch, restart):
    path = tmp_path.resolve() / "kernels"
    monkeypatch.setenv("ATTNFUSE_CACHE_DIR", str(path))
    monkeypatch.setattr(cache, "_temporary", lambda: tmp_path)
    return path


@pytest.fixture
def entry(folder, restart, builds):
    """A kernel that an earlier process left."""
    write()
    restart()
    builds.clear()
    (path,) = folder.iterdir()
    return path


def replace(path, content):
    """Not in place: this process has the old file mapped."""
    path.unlink()
    path.write_bytes(content)
    path.chmod(0o600)


def failing(number, function, folder):
    """`function`, but for an error whenever it is given a path in `folder`."""

    def call(*args, **options):
        if any(str(folder) in str(arg) for arg in (*args, *options.values())):
            raise OSError(number, os.strerror(number))
        return function(*args, **options)

    return call


def test_a_later_process_builds_nothing(entry, builds):
    write()
    assert not builds


def test_the_folder_and_its_entries_are_private(folder):
    before = os.umask(0)
    try:
        write()
    finally:
        os.umask(before)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:999] + bytes([x[999] ^ 1]) + x[1000:]],
    ids=["empty", "truncated", "one bit"],
)
def test_a_damaged_entry_is_built_again(entry, builds, restart, damage):
    replace(entry, damage(entry.read_bytes()))
    write()
    restart()
    write()
    assert len(builds) == 1


def test_a_read_only_folder_still_serves_what_it_has(entry, folder, builds, monkeypatch):
    # Permissions would not stop the superuser.
    monkeypatch.setattr(tempfile, "mkstemp", failing(errno.EROFS, tempfile.mkstemp, folder))
    write()
    assert not builds


@pytest.mark.parametrize(
    "number, module, name",
    [
        (errno.EROFS, tempfile, "mkstemp"),
        (errno.EACCES, os, "makedirs"),
        (errno.ENOSPC, os, "replace"),
    ],
    ids=["read-only", "cannot be made", "full"],
)
def test_an_unwritable_folder_costs_one_warning(folder, monkeypatch, number, module, name):
    monkeypatch.setattr(module, name, failing(number, getattr(module, name), folder))
    with pytest.warns(RuntimeWarning, match="ATTNFUSE_CACHE_DIR") as caught:
        write()
    assert len(caught) == 1 and os.strerror(number) in str(caught[0].message)
    assert not list(folder.glob("*")), "a draft was left behind"


@pytest.mark.skipif(len(isa.supported()) < 2, reason="needs two instruction sets")
def test_another_cpus_entry_is_not_taken(entry, folder, builds, restart, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", "portable")
    write()
    (own,) = set(folder.iterdir()) - {entry}
    replace(own, entry.read_bytes())  # not even under this CPU's name
    restart()
    write()
    assert len(builds) == 2


def test_another_systems_entry_is_not_taken(entry, builds, monkeypatch):
    monkeypatch.setattr(compiler, "_system", lambda: ("Linux", "riscv64", "musl", "1.2"))
    write()
    assert len(builds) == 1


@pytest.mark.parametrize("level, mode", [(0, 0o770), (0, 0o1777), (1, 0o777)])
def test_nothing_is_loaded_from_where_others_can_write(entry, builds, level, mode):
    entry.parents[level].chmod(mode)
    with pytest.warns(RuntimeWarning, match="other users can change it"):
        write()
    assert len(builds) == 1


def test_an_entry_that_others_can_write_is_replaced(entry, builds):
    entry.chmod(0o666)
    write()
    assert len(builds) == 1 and stat.S_IMODE(entry.stat().st_mode) == 0o600


def test_a_link_to_elsewhere_is_not_followed(entry, builds, tmp_path):
    entry.symlink_to(shutil.move(entry, tmp_path / "elsewhere.so"))
    write()
    assert len(builds) == 1 and not entry.is_symlink()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_eight_processes_fill_it_at_once(folder, builds):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(8)
    workers = [context.Process(target=lambda: (barrier.wait(), write())) for _ in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 8
    write()
    assert not builds and len(list(folder.iterdir())) == 1


@pytest.fixture
def no_compiler(entry, restart, monkeypatch):
    monkeypatch.setenv("CXX", "absent")


def test_a_host_with_no_compiler_takes_anyones_build(entry, no_compiler, monkeypatch):
    system = compiler._system()
    monkeypatch.setattr(compiler, "_system", lambda: (*system[:3], "99.0"))
    write()


def test_each_missing_kernel_is_named(entry, no_compiler):
    replace(entry, entry.read_bytes()[:-1])
    with pytest.warns(RuntimeWarning) as caught:
        write()
        programs.causal(programs.Shape(3, 70)).check(CPU)
    messages = " ".join(str(warning.message) for warning in caught)
    assert f"the cache write kernel {entry.name.rpartition('-')[0]} is not in" in messages
    assert "the attention kernel" in messages


def test_a_cache_is_not_left_half_filled_in_silence(folder, monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="no C"):
        attnfuse.fill_cache(lambda: None, tmp_path / "shipped")
    monkeypatch.setenv("CXX", "absent")
    with pytest.warns(RuntimeWarning), pytest.raises(RuntimeError, match="cannot be filled"):
        attnfuse.fill_cache(write, tmp_path / "shipped")
