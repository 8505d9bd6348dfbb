"""The workarounds that no test of the passes or of the invariants depends on."""

import warnings
from unittest import mock

import pytest
import torch

from attnfuse.compat.faults import fusion_order
from attnfuse.runtime import lowerings
from tests.compare import agree
from tests.probes import ops_run


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="Inductor needs no mending")
@pytest.mark.parametrize("is_ours", [True, False])
def test_a_reshaped_loop_reads_a_written_buffer_by_its_newest_name_in_our_graphs_alone(is_ours):
    from torch._inductor import dependencies, scheduler

    def codegen():
        scheduler.SchedulerNode.recompute_size_and_body(node)

    Graph = type("Graph", (), dict.fromkeys(["codegen", "codegen_subgraph"], staticmethod(codegen)))
    ours = Graph()
    fusion_order.keep_order_in(ours)
    before = dependencies.ReadWrites({dependencies.MemoryDep("cache", 0, (), ())}, set(), set())
    node = mock.Mock(read_writes=before, mutation_renames={"cache": "written"})
    (ours if is_ours else Graph()).codegen()
    names = [
        read.name for call in node.set_read_writes.call_args_list for read in call.args[0].reads
    ]
    assert names == ["written"] * is_ours


class Writer(torch.nn.Module):
    position = 0

    def forward(self, cache, new):
        cache[:, :, self.position : self.position + 1] = new


def test_a_reset_takes_back_the_attributes_that_were_made_symbolic(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")
    writer = Writer()
    compiled = torch.compile(writer, backend="attnfuse_eager")
    with torch.compiler.config.patch(dynamic_sources="theirs"):
        for _ in range(2):  # Dynamo forgets the backend at the first reset
            for writer.position in range(2, 5):
                compiled(torch.zeros(1, 2, 9, 4), torch.ones(1, 2, 1, 4))
            assert "position" in torch.compiler.config.dynamic_sources
            torch.compiler.reset()
            assert torch.compiler.config.dynamic_sources == "theirs"


@pytest.fixture
def left_to_inductor(monkeypatch, no_unasked_fallback):
    """With no kernels and no SDPA, a site stays as it is written."""
    monkeypatch.setattr(lowerings, "_BY_DEVICE", {})
    monkeypatch.setattr("attnfuse.passes.rewrite.sdpa.as_sdpa", lambda *args: None)
    warnings.filterwarnings("ignore", "attnfuse: running unfused, as written, because there are no")


@pytest.mark.parametrize("is_masked", [True, False])
def test_only_inductors_masked_attention_patterns_are_off(is_masked, left_to_inductor):
    def attend(q, k, v, mask):
        scores = q @ k.transpose(-2, -1) / 4.0
        return (scores + mask if is_masked else scores).softmax(-1) @ v

    mask = torch.zeros(1, 1, 8, 8).index_fill(2, torch.tensor(3), -torch.inf)
    with torch._inductor.config.patch(force_disable_caches=True):
        run = agree(attend, *(torch.randn(2, 4, 8, 16) for _ in "qkv"), mask, backend="attnfuse")
    with ops_run() as names:
        run()
    assert names["aten::_scaled_dot_product_flash_attention_for_cpu"] == (not is_masked)


WRONG_AXES = {
    "softmax over queries": lambda q, k, v: (q @ k.mT / 4.0).softmax(-2) @ v,
    "softmax over heads": lambda q, k, v: (q @ k.mT * 0.25).softmax(1) @ v,
    "another order of axes": lambda q, k, v: (
        (q.transpose(1, 3) @ k.transpose(1, 2).mT / 4.0).softmax(-1) @ v.transpose(1, 2)
    ),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", WRONG_AXES)
def test_inductors_attention_patterns_mind_the_axes(name, grad, left_to_inductor):
    args = [torch.randn(2, 8, 8, 8) for _ in "qkv"]
    with torch._inductor.config.patch(force_disable_caches=True):
        agree(WRONG_AXES[name], *args, backend="attnfuse", grad=grad)


def test_inductors_attention_patterns_keep_the_gradient_of_offset_keys():
    def attend(q, k, v):
        return (q @ k.mT / 48**0.5).softmax(-1) @ v

    q, k, v = (torch.randn(2, 4, 13, 48, dtype=torch.float64) for _ in "qkv")
    args = [t.requires_grad_() for t in (q, k + 1e7, v)]
    with torch._inductor.config.patch(force_disable_caches=True):
        found, expected = (
            torch.autograd.grad(run(*args), q, v)[0]
            for run in (torch.compile(attend, backend="attnfuse"), attend)
        )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_inductors_attention_patterns_keep_the_results_dtype():
    def attend(q, k, v):
        q, k, v = (x.permute(0, 2, 1, 3) for x in (q, k, v))
        return (q @ k.mT / 30.0).softmax(-1).half() @ v.half()

    args = [torch.randn(2, 8, 2, 1040) for _ in "qkv"]  # too wide for the kernels
    with torch._inductor.config.patch(force_disable_caches=True):
        agree(attend, *args, backend="attnfuse")


ENDINGS = {  # and whether the pattern may be applied
    "none": (lambda x: x, False),
    "a view and a sum": (lambda x: x.transpose(1, 2) + 1, False),
    "merged heads": (lambda x: x.transpose(1, 2).flatten(2), True),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("results", [1, 3])
def test_inductors_attention_patterns_keep_the_results_strides(results, ending):
    finish, is_applied = ENDINGS[ending]

    def attend(q, k, v):
        q, k, v = (x.permute(0, 2, 1, 3) for x in (q, k, v))
        scores = q @ k.mT / 3.0 if results == 1 else q @ k.mT
        return (finish(scores.softmax(-1) @ v), k, v)[:results]

    args = [torch.randn(2, 8, 2, 1040) / 8 for _ in "qkv"]
    with torch._inductor.config.patch(force_disable_caches=True):
        run = agree(attend, *args, backend="attnfuse")
    with ops_run() as names:
        run()
    assert names["aten::_scaled_dot_product_flash_attention_for_cpu"] == is_applied


def test_a_users_pattern_is_applied_whatever_its_arguments_are_called():
    from torch._inductor import pattern_matcher

    def search(query, mask):
        return query.sin() * mask

    def replace(query, mask):
        return query.cos() * mask

    patterns, args = pattern_matcher.PatternMatcherPass(), [torch.randn(4), torch.randn(4)]
    pattern_matcher.register_replacement(search, replace, args, pattern_matcher.fwd_only, patterns)
    options = {"force_disable_caches": True, "post_grad_custom_post_pass": patterns.apply}
    with torch._inductor.config.patch(options):
        torch.testing.assert_close(torch.compile(search, backend="attnfuse")(*args), replace(*args))
