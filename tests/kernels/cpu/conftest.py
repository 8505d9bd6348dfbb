"""These tests take the C++ lowering."""

import pytest
import torch

from attnfuse.kernels import cache
from attnfuse.kernels.cpu import compiler, kernel
from attnfuse.runtime import call_cache


@pytest.fixture(autouse=True)
def _cpu_lowering(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "cpu")


@pytest.fixture
def restart(monkeypatch):
    """A function that forgets every kernel, as a new process would have."""

    def forget():
        monkeypatch.setattr(compiler, "_libraries", {})
        call_cache.clear()
        kernel._variants.cache_clear()
        cache._warn.cache_clear()

    forget()
    yield forget
    forget()


@pytest.fixture
def builds(monkeypatch):
    """The sources that reach the compiler."""
    sources, build = [], compiler._build

    def counted(command, source):
        sources.append(source)
        return build(command, source)

    monkeypatch.setattr(compiler, "_build", counted)
    return sources


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
