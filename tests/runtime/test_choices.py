"""Which sites go to PyTorch's own kernel, and what happens where ours cannot be built."""

import json
import math

import pytest
import torch
import torch.nn.functional as F

import attnfuse
from attnfuse.kernels import cpu
from attnfuse.kernels.cpu import isa
from attnfuse.kernels.lowering import Unavailable
from attnfuse.runtime import call_cache, choices, lowerings, timing
from tests.compare import agree, assert_same
from tests.passes.recognise.spellings import MATCHES, attend, inputs_for, offsets, repeated
from tests.probes import fused, ops_run, watch_launches

PYTORCH = {"prefer": "pytorch"}
sdpa = F.scaled_dot_product_attention


def causal(x, kg, vg):
    scores = x @ repeated(kg).mT / 4
    return attend(scores.masked_fill(offsets(x, kg) > 0, -math.inf), repeated(vg))


def packed(x, weight):
    q, k, v = (x[:, 0] @ weight[:48].T).unflatten(-1, (2, 3, 8)).permute(3, 0, 2, 1, 4)
    return attend(q @ k.mT * 0.3, v).transpose(1, 2).flatten(2)


EXPRESSIBLE = {
    "causal, grouped": causal,
    "fewer queries than keys": lambda q, k, v: attend(
        (q @ k.mT).masked_fill(offsets(q, k) > 0, torch.finfo(q.dtype).min), v
    ),
    "heads packed by a projection": packed,
    "one query on a slice": lambda q, kg, vg: attend(
        q[:, :, :1] @ repeated(kg[:, :, 3:50]).mT, repeated(vg[:, :, 3:50])
    ),
    "no batch": lambda q, k, v: attend(q[0, 0] @ k[0, 0].T, v[0, 0]),
    "shared by the batch": lambda q, k, v: attend(q @ k[:1].mT, v),
    "SDPA": lambda q, k, v: sdpa(q, k, v, is_causal=True),
    "SDPA with a given mask": lambda q, k, v, keep: sdpa(q, k, v, keep),
    "SDPA on repeated heads": lambda q, kg, vg: sdpa(q, repeated(kg), repeated(vg)),
}
# SDPA would lose digits of their queries' gradient.
HAND_WRITTEN_CAUSAL = "causal, grouped", "fewer queries than keys"
BEYOND = {
    "a modest fill": lambda q, k, v: attend((q @ k.mT).masked_fill(offsets(q, k) > 0, -1e4), v),
    "a mask that may hide a row": lambda q, k, v, keep: attend(
        (q @ k.mT).masked_fill(~keep, -math.inf), v
    ),
    "aligned to the last key": lambda q, k, v: attend(
        (q @ k.mT).masked_fill(offsets(q, k) > 61, -math.inf), v
    ),
    "a soft cap": lambda q, k, v: attend((q @ k.mT).tanh(), v),
    "a scale for each head": lambda q, k, v, per_head: attend(q @ k.mT * per_head, v),
    "a narrower value": lambda q, k, v: attend(q @ k.mT, v[..., :8]),
    "SDPA with a mask to build": lambda q, k, v: sdpa(q, k, v, offsets(q, k).abs() < 5),
    "SDPA on gathered keys": lambda q, k, v, slots: sdpa(q, k[:, :, slots], v[:, :, slots]),
}


def kernels_run(run):
    """Ours, PyTorch's, and softmaxes."""
    with ops_run() as names:
        run()
    theirs = names["aten::_scaled_dot_product_flash_attention_for_cpu"]
    return fused(names), theirs, names["aten::_softmax"]


@pytest.mark.parametrize("mode", ["static", "dynamic", "grad"])
@pytest.mark.parametrize("name", EXPRESSIBLE)
def test_what_sdpa_can_express_becomes_that_call(name, mode):
    function, modes = EXPRESSIBLE[name], {"dynamic": mode == "dynamic", "grad": mode == "grad"}
    ours = mode == "grad" and name in HAND_WRITTEN_CAUSAL
    ran = kernels_run(agree(function, *inputs_for(function), options=PYTORCH, **modes))
    assert ran == (ours, not ours, 0)


@pytest.mark.parametrize("function, kernels", [(causal, (1, 0, 0)), (packed, (0, 1, 0))])
def test_it_trains_through_inductor(function, kernels):
    settings = {"backend": "attnfuse", "grad": True, "options": PYTORCH | {"strict": True}}
    assert kernels_run(agree(function, *inputs_for(function), **settings)) == kernels


@pytest.mark.parametrize("name", BEYOND)
def test_the_rest_runs_on_our_kernels(name, monkeypatch):
    lowered = set()
    watch_launches(lambda plan, _: lowered.add(plan.lowering), monkeypatch.setattr)
    assert kernels_run(agree(BEYOND[name], *inputs_for(BEYOND[name]), options=PYTORCH)) == (1, 0, 0)
    assert lowered == {"cpu"}


@pytest.mark.parametrize("fill, ours", [(-2e4, 1), (torch.finfo(torch.float16).min, 0)])
def test_scores_may_lie_below_a_fill_in_float16(fill, ours, monkeypatch):
    def function(q, k, v):
        return attend((q @ k.mT).masked_fill(offsets(q, k) > 0, fill), v)

    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")
    q, v = torch.full((1, 2, 9, 16), 40.0).half(), torch.randn(1, 2, 9, 16).half()
    assert kernels_run(agree(function, q, -q, v, options=PYTORCH)) == (ours, 1 - ours, 0)


@pytest.mark.parametrize("grad", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rule", MATCHES)
def test_every_spelling_is_right_whichever_kernel_it_gets(rule, grad, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")
    function, sites = MATCHES[rule]
    ours, theirs, _ = kernels_run(
        agree(function, *inputs_for(function), options=PYTORCH, grad=grad)
    )
    assert ours + theirs == sites


@pytest.mark.parametrize("name", ["causal, grouped", "SDPA"])
def test_pytorchs_kernel_is_named_and_not_counted_as_ours(name):
    report = attnfuse.explain(EXPRESSIBLE[name], prefer="pytorch")(*inputs_for(EXPRESSIBLE[name]))
    (site,) = report.sites
    assert site.kernel == "pytorch" and "prefer='pytorch'" in site.why and not report.left_alone
    assert report.headline.startswith("0 of 1 attention sites fused, and 1 on PyTorch's own kernel")


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.delenv("ATTNFUSE_PREFER", raising=False)
    monkeypatch.setattr(choices, "TABLE", tmp_path / "choices.json")
    choices._by_figures.cache_clear()
    yield lambda **row: choices.TABLE.write_text(json.dumps({isa.chosen().name: row}))
    choices._by_figures.cache_clear()


@pytest.mark.parametrize("ratio, kernel", [(0.8, "cpu"), (1.1, "pytorch"), (None, "pytorch")])
def test_ours_runs_only_where_it_was_measured_to_win(table, ratio, kernel):
    table(**{"prefill float32": ratio, "decode float32": 0.5})
    (site,) = attnfuse.explain(causal)(*inputs_for(causal)).sites
    assert site.kernel == kernel
    assert ("not been measured" if ratio is None else f"{ratio:.2f}") in site.why


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "keys, size, mask, ratio, kernel",
    [
        (260, 512, None, 1.2, "pytorch"),
        (260, 512, "padding", 1.2, "pytorch"),
        (260, 512, None, 0.8, "cpu"),
        (260, 512, None, None, "cpu"),
        (260, 512, "causal", 1.2, "cpu"),
        (260, 256, None, 1.2, "cpu"),
        (7, 512, None, 1.2, "cpu"),
    ],
)
def test_a_wide_head_has_its_own_column(table, keys, size, mask, ratio, kernel, grad):
    padding = torch.arange(keys)[None] > 3 if mask == "padding" else None

    def function(q, k, v):
        return sdpa(q, k, v, padding, is_causal=mask == "causal")

    column = "training float32" if grad else "prefill float32"
    table(**{column: 0.5, f"wide {column}": ratio})
    args = torch.randn(3, 1, 1, keys, size, requires_grad=grad).unbind()
    (site,) = attnfuse.explain(function)(*args).sites
    assert site.kernel == kernel


def test_amx_keeps_half_precision_with_pytorch(table, monkeypatch):
    table(**{"prefill float32": 0.5, "prefill": 0.5})
    monkeypatch.setattr(isa, "has_amx", lambda: True)
    dtypes, device = (torch.float32, torch.bfloat16), torch.device("cpu")
    assert [choices.choose("measured", device, d, "prefill").is_ours for d in dtypes] == [
        True,
        False,
    ]


def test_timings_are_kept_for_the_next_process(table, tmp_path, monkeypatch):
    table(**{"decode float32": 0.1})
    monkeypatch.setenv("ATTNFUSE_CACHE_DIR", str(tmp_path))
    ratios = iter([1.25, 0.5])
    monkeypatch.setattr(timing, "worst_ratio", lambda *_: next(ratios))
    for _ in range(2):
        choices._by_figures.cache_clear()
        choice = choices.choose("timed", torch.device("cpu"), torch.float32, "decode")
        assert not choice.is_ours and "1.25" in choice.why


def test_timing_runs_both_kernels_and_leaves_the_generator_alone():
    state = torch.get_rng_state()
    ours, theirs, _ = kernels_run(
        lambda: timing.worst_ratio(torch.device("cpu"), torch.float32, "decode")
    )
    assert ours == theirs > 0 and torch.equal(state, torch.get_rng_state())


def test_a_bad_preference_is_named():
    with pytest.raises(Exception, match=r"'prefer' must be one of .*, not 'fastest'"):
        torch.compile(causal, backend="attnfuse", options={"prefer": "fastest"})(
            *inputs_for(causal)
        )


def refuse(*args):
    raise Unavailable("it does not fit")


def test_a_kernel_that_cannot_be_built_leaves_the_users_code(monkeypatch):
    monkeypatch.setattr(cpu, "attention", refuse)
    with pytest.warns(RuntimeWarning, match="as written, because it does not fit") as warned:
        runs = [agree(f, *inputs_for(f)) for f in (causal, packed)]
    assert len(warned) == 2 and [kernels_run(run) for run in runs] == [(0, 0, 1)] * 2
    strict = torch.compile(causal, backend="attnfuse_eager", options={"strict": True})
    with pytest.raises(Exception, match="no kernel can run this attention: it does not fit"):
        strict(*inputs_for(causal))


def test_a_kernel_that_fails_at_its_launch_does_not_end_the_run(monkeypatch):
    triton = pytest.importorskip("attnfuse.kernels.triton")
    monkeypatch.setenv("ATTNFUSE_KERNEL", "triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(call_cache, "entry", lambda *key: call_cache.CacheEntry())
    monkeypatch.setattr(triton, "attention", lambda *args: refuse)
    compiled, args = torch.compile(causal, backend="attnfuse_eager"), inputs_for(causal)
    with pytest.warns(RuntimeWarning, match="on the PyTorch reference, because it does not fit"):
        assert_same(compiled(*args), causal(*args))


def test_a_device_with_no_kernels_keeps_its_code_or_gets_sdpa(monkeypatch):
    def step(q, k, v):
        k[:, :, :9] = q
        return attend((q @ k.mT).tanh(), v), attend(q @ k.mT, v)

    monkeypatch.setattr(lowerings, "_BY_DEVICE", {})
    with pytest.warns(RuntimeWarning, match="no kernels for cpu"):
        report = attnfuse.explain(step, prefer="pytorch")(*inputs_for(step))
    assert [site.kernel for site in report.sites] == ["pytorch"] and not report.writes
    assert ["no kernels for cpu" in site.reason for site in report.left_alone] == [True]
