import pytest


@pytest.fixture
def reference(monkeypatch):
    """For tests of what happens around the kernels, which then build nothing."""
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")
