"""Quick and seeded by default. ATTNFUSE_TEST_LONG=1 runs many more examples, with new seeds."""

import os

import pytest
from hypothesis import HealthCheck, Phase, settings

LONG = os.environ.get("ATTNFUSE_TEST_LONG") == "1"


def examples(quick, long):
    return settings(
        max_examples=long if LONG else quick,
        derandomize=not LONG,
        phases=[Phase.generate],  # shrinking would compile for minutes; a program is short anyway
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def batches(long):
    """Spreads the long mode over workers."""
    return pytest.mark.parametrize("batch", range(long if LONG else 1))
