"""Random scenarios: several calls, with edits in and between them, on tame and wild numbers."""

import pytest
from hypothesis import given

from attnfuse.runtime import launch
from tests.generated import outcomes
from tests.generated.budget import batches, examples
from tests.generated.scenarios import scenarios


def check_scenarios(kernel, backend, budget, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", kernel)
    launches, attention, fused = [], launch.attention, []
    monkeypatch.setattr(launch, "attention", lambda *a: launches.append(1) or attention(*a))

    @budget
    @given(scenarios)
    def check(scenario):
        launches.clear()
        for fault, detail in outcomes.faults(scenario, backend).items():
            simplest = outcomes.simplest(scenario, backend, fault)
            pytest.fail(f"{fault} {detail}\n{outcomes.described(simplest)}")
        fused.append(bool(launches))

    check()
    assert sum(fused) >= len(fused) / 3  # or the scenarios would test little but eager


@batches(long=20)
def test_on_the_reference(batch, monkeypatch):
    check_scenarios("reference", "attnfuse_eager", examples(80, 150), monkeypatch)


@batches(long=10)
def test_where_pytorchs_kernel_is_preferred(batch, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_PREFER", "pytorch")
    check_scenarios("reference", "attnfuse_eager", examples(40, 150), monkeypatch)


@batches(long=10)
def test_on_the_cpu_kernels_with_inductor(batch, monkeypatch):
    check_scenarios("cpu", "attnfuse", examples(8, 30), monkeypatch)
