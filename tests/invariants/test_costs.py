"""A rewrite never multiplies the work, nor does its own work grow exponentially. An internal error
costs one site."""

import cProfile
import math
import pstats

import pytest
import torch

import attnfuse
from attnfuse.ir.integers import value_of
from attnfuse.passes.rewrite import graph, plan, splice
from tests.invariants.calls import attend, qkv, sites_if_equal
from tests.probes import watch_launches


def test_scores_are_computed_once_when_a_view_cuts_the_features(monkeypatch):
    def pixel_shuffle(q, k, v):
        return attend(q, k, v).view(2, 3, 4, 8, 2, 2).permute(0, 3, 1, 4, 2, 5).reshape(2, 8, 6, 8)

    def count(call, tensors):
        axes = (*call.program.batch, *call.program.rows, call.program.key)
        scores.add(math.prod(value_of(axis.size, call.geometry.ints) for axis in axes))

    scores = set()
    watch_launches(count, monkeypatch.setattr)
    assert sites_if_equal(pixel_shuffle, lambda: [torch.randn(2, 12, n) for n in (8, 8, 32)]) == 1
    assert scores == {2 * 12 * 12}


def overlapping_slices(scores, steps):
    bias = torch.zeros(48, 48)
    for n in range(steps):
        bias[2 * n : 2 * n + 7, n : n + 9] += 0.3
    return scores + bias


def smoothed_bias(scores, steps):
    bias = torch.eye(48)
    for n in range(steps):
        bias = (bias + bias.roll(n + 1, 1)) / 2
    return scores + bias


def doubled_mask(scores, steps):
    mask = torch.full((48, 48), -torch.inf).triu(1)
    for _ in range(steps):
        mask = mask + mask
    return scores + mask


def smoothed_scores(scores, steps):
    for n in range(steps):
        scores = (scores + scores.roll(n + 1, 2)) / 2
    return scores


@pytest.mark.parametrize(
    "change", [overlapping_slices, smoothed_bias, doubled_mask, smoothed_scores]
)
def test_twice_the_steps_do_not_square_the_passes_work(change, monkeypatch):
    def calls(steps):
        profile, real = cProfile.Profile(), graph.rewrite
        monkeypatch.setattr(attnfuse.backend, "rewrite", lambda *args: profile.runcall(real, *args))
        torch.compiler.reset()
        sites = sites_if_equal(lambda q, k, v: change(q @ k.mT, steps).softmax(-1) @ v, make)
        assert sites == (change is not smoothed_scores)
        return pstats.Stats(profile).total_calls

    def make():
        return qkv(48)

    assert calls(20) < 6 * calls(10)


def two_sites(q, k, v):
    return attend(attend(q, k, v)[..., :4], k[..., 4:], v)


@pytest.mark.parametrize("stage", ["recognise", "splice"])
def test_an_internal_error_at_one_site_leaves_the_other_fused(stage, monkeypatch):
    recognise, emit = plan.recognise, splice.Splicer._emit

    def failing_recognise(*args):
        fusion = recognise(*args)
        return 1 / 0 if "axis(4)" in fusion.calls[0].text else fusion

    def failing_emit(splicer, op):
        return 1 / 0 if "attention" in op.name and "axis(4)" in op.args[0] else emit(splicer, op)

    if stage == "recognise":
        monkeypatch.setattr(plan, "recognise", failing_recognise)
    else:
        monkeypatch.setattr(splice.Splicer, "_emit", failing_emit)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        assert sites_if_equal(two_sites, qkv) == 1
        report = attnfuse.explain(two_sites)(*qkv())
    assert len(report.sites) == len(report.errors) == 1
    assert ["internal error" in site.reason for site in report.left_alone] == [True]
