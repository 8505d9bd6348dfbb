"""Layers that are built, loaded, saved, moved, calibrated and called in any order."""

import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from tests.generated.budget import batches, examples
from tests.generated.layer_scenarios import draw, play


@batches(long=2)
@pytest.mark.parametrize(
    ("backend", "quick", "long"), [(None, 45, 1000), ("aot_eager", 6, 100), ("attnfuse", 2, 40)]
)
def test_a_layer_agrees_with_its_account(batch, backend, quick, long, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")

    @examples(quick, long)
    @given(st.integers(0, 2**32))
    def check(seed):
        design, steps = draw(seed, backend)
        note("\n".join(map(str, [design, *steps])))
        play(design, steps)

    check()
