"""Every lowering's attention sees what its update wrote, however large the cache."""

import pytest

from tests.kernels.decode_step import DecodeStep
from tests.kernels.programs import assert_accurate


@pytest.mark.slow  # it reserves 8 GiB of addresses, and touches 2 MiB
def test_a_cache_beyond_32_bits(device):
    step = DecodeStep(device, pages=DecodeStep.PAGES_BEYOND_32_BITS)
    for _ in range(2):
        assert_accurate(step().cpu(), *step.expected())
        step.advance()
