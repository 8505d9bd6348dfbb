import pytest

from attnfuse.kernels.triton import runtime


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "triton")
    return "triton"


@pytest.fixture
def launched(monkeypatch):
    """Every launch of the test, which all still run."""
    found, run = [], runtime.run
    monkeypatch.setattr(runtime, "run", lambda some, at: (found.extend(some), run(some, at)))
    return found
