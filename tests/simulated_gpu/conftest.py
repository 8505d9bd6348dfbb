import warnings

import pytest


@pytest.fixture
def default_settings(default_preference, no_unasked_fallback, monkeypatch):
    """What a user of a GPU gets, whatever this machine's CPU would take."""
    monkeypatch.delenv("ATTNFUSE_PREFER", raising=False)
    monkeypatch.delenv("ATTNFUSE_KERNEL", raising=False)
    warnings.filterwarnings("ignore", "attnfuse: running unfused.*compute capability 8.0")
