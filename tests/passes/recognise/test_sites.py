import re

import pytest
import torch

import attnfuse
from tests.compare import Ran, compare
from tests.passes.recognise.spellings import MATCHES, MISSES, inputs_for


@pytest.mark.parametrize("mode", ["static", "dynamic", "grad"])
@pytest.mark.parametrize("rule", MATCHES)
def test_a_spelling_fuses(rule, mode, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")
    function, sites = MATCHES[rule]
    ran = compare(function, *inputs_for(function), dynamic=mode == "dynamic", grad=mode == "grad")
    assert ran == Ran(sites, updates=0, softmaxes=0)


@pytest.mark.parametrize("rule", list(MATCHES)[::2])
def test_a_spelling_runs_on_the_cpu_kernels(rule, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "cpu")
    function, sites = MATCHES[rule]
    grad = list(MATCHES).index(rule) % 4 == 0
    assert compare(function, *inputs_for(function), grad=grad) == Ran(sites, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("rule", MATCHES)
def test_a_spelling_trains_on_each_kernel(rule, kernel, device):
    function, sites = MATCHES[rule]
    backend = "attnfuse" if kernel == "cpu" else "attnfuse_eager"
    with device:
        assert compare(function, *inputs_for(function), backend=backend, grad=True).sites == sites


@pytest.mark.parametrize("rule", MISSES)
def test_a_near_miss_is_left_alone_with_a_reason(rule):
    function, words = MISSES[rule]
    assert compare(function, *inputs_for(function)).sites == 0
    with torch.no_grad():
        report = attnfuse.explain(function)(*inputs_for(function))
    assert not report.errors
    assert words and report.left_alone
    assert all(words in site.reason for site in report.left_alone), report


def test_scores_changed_in_slices_are_multiplied_once():
    function, _ = MATCHES["slices"]
    (site,) = attnfuse.explain(function)(*inputs_for(function)).sites
    assert len(set(re.findall(r"dot\(.*?\]\)", site.formula))) == 1
