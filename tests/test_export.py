"""Exported models are fused, equal to eager, and run in another process with no compiler."""

import copy
import functools
import math
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.export import Dim
from torch.nn.attention.flex_attention import flex_attention

import attnfuse
from attnfuse import exporting
from attnfuse.errors import ProgramError
from attnfuse.ir import text
from tests import probes
from tests.compare import assert_same, assert_same_gradients, gradients, tensors

LENGTH = Dim("length", max=200)
SHAPES = {"x": {1: LENGTH}, "positions": {0: LENGTH}}
STORED = Path(__file__).parent / "stored"


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 96)

    def heads(self, x):
        return self.project(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)

    def forward(self, x, positions):
        q, k, v = self.heads(x)
        scores = (q @ k.mT / 4).masked_fill(positions[:, None] < positions, -math.inf)
        return {"out": scores.float().softmax(-1).to(v.dtype) @ v}


class Cached(Causal):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, 2, 200, 16))
        self.register_buffer("values", torch.zeros(1, 2, 200, 16))

    def forward(self, x, positions):
        q, k, v = self.heads(x)
        self.keys.index_copy_(2, positions, k)
        self.values.index_copy_(2, positions, v)
        visible = torch.arange(200) <= positions[:, None]
        return nn.functional.scaled_dot_product_attention(q, self.keys, self.values, visible)


class InRegions(Cached):
    @torch.no_grad()
    def forward(self, x, positions):
        with torch.autocast("cpu", enabled=False):
            return super().forward(x, positions)


class UnderAutocast(Causal):
    def forward(self, x, positions):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x, positions)["out"]


def inputs(length, start=0):
    return torch.randn(1, length, 32), torch.arange(start, start + length)


def exported(model, length=9):
    x, positions = inputs(length)
    return attnfuse.export(
        copy.deepcopy(model), (x,), {"positions": positions}, dynamic_shapes=SHAPES
    )


def own_ops(program):
    graphs = [part.graph for part in program.graph_module.modules()]
    names = [str(node.target).split(".") for graph in graphs for node in graph.nodes]
    return Counter(name[1] for name in names if name[0] == "attnfuse")


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")


@pytest.mark.parametrize("kind", [Cached, InRegions])
def test_attention_and_writes_are_fused_at_any_length(reference, kind):
    model = kind().eval()
    with torch.no_grad():
        program = exported(model)
    assert own_ops(program)["attention"] == 1 and own_ops(program)["kv_update"] >= 1
    assert program.state_dict.keys() == model.state_dict().keys()
    module = program.module()
    for x, positions in (inputs(70), inputs(1, 70), inputs(3, 71)):
        found = module(x, positions=positions)
        assert not found.requires_grad
        torch.testing.assert_close(found, model(x, positions))
    torch.testing.assert_close(module.keys, model.keys)


def test_gradients_are_eagers(reference):
    model, (x, positions) = Causal(), inputs(20)
    program = exported(model)
    assert own_ops(program)["attention_with_stats"] == 1
    found, expected = (
        torch.autograd.grad(
            m(x.requires_grad_(), positions=positions)["out"].square().sum(), [x, m.project.weight]
        )
        for m in (program.module(), model)
    )
    torch.testing.assert_close(found, expected)


@torch.no_grad()
def test_autocast_is_kept(reference):
    model, (x, positions) = UnderAutocast(), inputs(20)
    program = exported(model)
    found, expected = program.module()(x, positions=positions), model(x, positions)
    assert own_ops(program)["attention"] == 1 and found.dtype == torch.bfloat16
    torch.testing.assert_close(found, expected, atol=2**-6, rtol=0)  # two steps of a bf16 near 1


def attend(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


class Keywords(nn.Module):
    def forward(self, q, unused=None, k=None, v=None):
        return attend(q, k, v)


@pytest.mark.parametrize("by_name", [True, False])
def test_dynamic_shapes_are_given_as_to_torch_export(reference, by_name):
    q, k, v = torch.randn(3, 1, 2, 9, 16)
    shapes = {"q": None, "k": {2: LENGTH}, "v": {2: LENGTH}}
    shapes = shapes if by_name else tuple(shapes.values())
    program = attnfuse.export(Keywords(), (q,), {"v": v, "k": k}, dynamic_shapes=shapes)
    k, v = torch.randn(2, 1, 2, 30, 16)
    torch.testing.assert_close(program.module()(q, v=v, k=k), attend(q, k, v))


def test_a_running_average_does_not_cost_the_gradients(reference):
    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm2d(2)

        def forward(self, x):
            self.norm.running_mean.copy_(x.detach().mean((0, 2, 3)))
            return attend(self.norm(x), x, x)

    model, x = Normed(), torch.randn(1, 2, 9, 16, requires_grad=True)
    module = attnfuse.export(Normed(), (x,)).module()
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (module, model)))


def test_gradients_pass_through_a_cache(reference):
    model, (x, positions) = Cached().eval(), inputs(20)
    program = exported(model)
    assert own_ops(program)["attention_with_stats"] == 1
    found, expected = (
        torch.autograd.grad(m(x.requires_grad_(), positions=positions).square().sum(), x)
        for m in (program.module(), model)
    )
    torch.testing.assert_close(found, expected)
    with torch.no_grad(), probes.ops_run() as names:
        program.module()(x, positions=positions)
    assert probes.fused(names) == names["attnfuse::snapshot"] == 1  # of the result, not the cache


def test_a_queue_does_not_cost_the_gradients(reference):
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("queue", torch.zeros(8, 16))

        def forward(self, x):
            out = attend(x, x, x)
            self.queue[:2] = out.detach().mean((1, 2))
            return out

    model, x = Remembering().eval(), torch.randn(2, 3, 20, 16, requires_grad=True)
    module = attnfuse.export(Remembering().eval(), (x,)).module()
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), x) for m in (module, model)))
    torch.testing.assert_close(module.queue, model.queue)


@pytest.mark.parametrize("kind", [Causal, Cached])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_program_for_inference_refuses_a_backward_pass(reference, kind, backend):
    model, (x, positions) = kind(), inputs(20)
    with torch.no_grad():
        module = exported(model).module()
    assert not any(weight.requires_grad for weight in module.parameters())
    run = module if backend is None else torch.compile(module, backend=backend)
    (out,) = tensors(run(x.requires_grad_(), positions=positions))
    torch.testing.assert_close(out, *tensors(model(x, positions)))
    with pytest.raises(RuntimeError, match="exported under no_grad"):
        (out.sum() + x.sum()).backward()


def test_an_export_leaves_the_models_own_parameters_learnt():
    model = Causal()
    with torch.no_grad():
        attnfuse.export(model, inputs(9))
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_program_that_trains_has_tangents(reference):
    model, (x, positions) = Causal(), inputs(20)
    found, expected = (
        torch.func.jvp(functools.partial(each, positions=positions), (x,), (x.sin(),))
        for each in (exported(model).module(), model)
    )
    assert_same(found, expected)


def test_a_program_for_inference_refuses_a_tangent(reference):
    with torch.no_grad():
        module = exported(Causal()).module()
    x, positions = inputs(20)
    with torch.no_grad(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: module(x, positions=positions), (x,), (x,))
    with torch.no_grad(), forward_ad.dual_level():
        module(x, positions=positions)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            module(forward_ad.make_dual(x, x), positions=positions)


class Projected(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)

    def forward(self, q, k, v):
        return attend(self.project(q), k, v)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("way", ["autocast", "cast"])
def test_it_follows_autocast_and_a_cast_of_the_model(way, trains, preference):
    model, args = Projected(), torch.randn(3, 2, 3, 40, 16).unbind()
    with torch.set_grad_enabled(trains):
        module = attnfuse.export(copy.deepcopy(model), args).module()
    if way == "cast":
        model, module, args = model.bfloat16(), module.bfloat16(), [x.bfloat16() for x in args]
    with torch.autocast("cpu", enabled=way == "autocast"), probes.ops_run() as names:
        found, expected = module(*args), model(*args)
    assert_same(found, expected)
    assert probes.fused(names) == (preference == "attnfuse")
    assert names["aten::_softmax"] == 1  # eager's
    if trains:
        both = zip((found, expected), (module, model))
        found, expected = (gradients(out, [m.project.weight]) for out, m in both)
        assert_same_gradients(found, expected, torch.bfloat16)


class WithStatistics(Projected):
    def forward(self, q, k, v):
        scores = self.project(q) @ k.mT
        return scores.softmax(-1) @ v, scores.logsumexp(-1)


class InFloat32(Projected):
    def forward(self, q, k, v):
        return attend(q, k, self.project(v).float())


@torch.no_grad()
@pytest.mark.parametrize("kind", [WithStatistics, InFloat32])
def test_each_result_has_eagers_dtype_after_a_cast(reference, kind):
    model, args = kind(), torch.randn(3, 2, 3, 40, 16) / 2
    module = attnfuse.export(copy.deepcopy(model), args.unbind()).module()
    given = [*args[:2], args[2].bfloat16()] if kind is InFloat32 else args.bfloat16()
    assert_same(module.bfloat16()(*given), model.bfloat16()(*given))


class BySums(nn.Module):
    def forward(self, q, k, v):
        weights = (q[..., None, :] * k[..., None, :, :]).sum(-1).softmax(-1)
        return (weights[..., None] * v[..., None, :, :]).sum(-2)


@torch.no_grad()
def test_sums_of_products_do_not_follow_autocast(reference):
    args = torch.randn(3, 2, 3, 40, 16).unbind()
    program = attnfuse.export(BySums(), args)
    with torch.autocast("cpu"):
        assert_same(program.module()(*args), BySums()(*args))
    assert own_ops(program)["attention"] == 1


@torch.no_grad()
def test_a_program_exported_under_autocast_does_not_keep_it_in_silence(preference):
    model, args = Projected(), torch.randn(3, 2, 3, 40, 16).unbind()
    with torch.autocast("cpu"):
        module = attnfuse.export(model, args).module()
        assert_same(module(*args), model(*args))
    with pytest.raises(ValueError, match=r"export it again for torch\.float32"):
        module(*args)


@torch.no_grad()
def test_a_program_in_half_precision_is_not_passed_off_as_a_wider_one(reference):
    args = torch.randn(3, 2, 3, 40, 16)
    module = attnfuse.export(Projected().bfloat16(), args.bfloat16().unbind()).module()
    with pytest.raises(ValueError, match=r"export it again for torch\.float32"):
        module.float()(*args)


@pytest.mark.parametrize("strict", [False, True])
def test_it_takes_the_keywords_of_torch_export(reference, strict):
    model, args = Projected(), tuple(torch.randn(2, 3, 40, 16) for _ in "qkv")
    program = attnfuse.export(model, args, strict=strict)
    assert own_ops(program)["attention_with_stats"] == 1
    assert_same(program.module()(*args), model(*args))


@pytest.mark.parametrize("strict", [False, True])
def test_flex_attention_is_exported_with_its_gradients(reference, strict):
    class Flex(Projected):
        def forward(self, q, k, v):
            return flex_attention(self.project(q), k, v)

    model, args = Flex(), tuple(torch.randn(2, 3, 40, 16) for _ in "qkv")
    module = attnfuse.export(model, args, strict=strict).module()
    found, expected = module(*args), Projected.forward(model, *args)
    assert_same(found, expected)
    assert_same_gradients(*(gradients(out, [model.project.weight]) for out in (found, expected)))


@torch.no_grad()
@pytest.mark.parametrize("size", [16, 512])
def test_the_choice_of_a_kernel_does_not_cap_the_length(preference, size):
    shapes = {name: {2: Dim.AUTO} for name in "qkv"}
    args = {name: torch.randn(1, 1, 9, size) for name in "qkv"}
    module = attnfuse.export(Keywords(), (), args, dynamic_shapes=shapes).module()
    q, k, v = torch.randn(3, 1, 1, 300, size) / 4
    assert_same(module(q=q, k=k, v=v), attend(q, k, v))


def test_inputs_that_come_to_overlap_are_refused(reference):
    class Step(nn.Module):
        def forward(self, q, keys, values, place):
            keys.index_copy_(2, place, q)
            return attend(q, keys, values)

    q, keys, values, place = (
        torch.randn(1, 2, 1, 16),
        *torch.randn(2, 1, 2, 9, 16),
        torch.tensor([3]),
    )
    with torch.no_grad():
        module = attnfuse.export(Step(), (q, keys.clone(), values.clone(), place)).module()
    torch.testing.assert_close(module(q, keys, values, place), attend(q, keys, values))
    with pytest.raises(ValueError, match="keys and values overlap"):
        module(q, keys, keys, place)


def test_attention_that_stays_unfused_warns():
    class Leaky(nn.Module):
        def forward(self, q):
            weights = (q @ q.mT).softmax(-1)
            return weights @ q, weights

    with pytest.warns(RuntimeWarning, match="exported unfused"):
        attnfuse.export(Leaky(), (torch.randn(1, 2, 8, 16),))


def test_what_a_rewrite_assumes_of_a_size_reaches_the_program(reference, monkeypatch):
    def assuming(module, settings):
        x = module.graph.find_nodes(op="placeholder")[0].meta["example_value"]
        assert x.shape[1] < 50
        return attnfuse.backend.transform(module, settings)

    monkeypatch.setattr(exporting, "transform", assuming)
    with pytest.raises(Exception, match="Constraints violated"):
        exported(Causal())


ELSEWHERE = """
import shutil, sys, warnings, torch, attnfuse
from tests import probes
assert not any(map(shutil.which, ("g++", "clang++", "c++")))
warnings.filterwarnings("error", "attnfuse")
module = torch.export.load(sys.argv[1] + "/model.pt2").module()
probes.watch_launches(lambda plan, tensors: print(plan.lowering, type(plan.program).__name__))
for x, positions, expected in torch.load(sys.argv[1] + "/cases.pt"):
    torch.testing.assert_close(module(x, positions=positions), expected)
"""


@torch.no_grad()
def test_another_length_in_a_process_with_no_compiler(tmp_path):
    model = Cached()
    program = exported(model)
    attnfuse.fill_cache(program, tmp_path / "kernels")
    assert not program.state_dict["keys"].any()
    torch.export.save(program, tmp_path / "model.pt2")
    cases = [(*case, model(*case)) for case in (inputs(130), inputs(1, 130), inputs(16, 131))]
    torch.save(cases, tmp_path / "cases.pt")
    bare = {"PATH": str(tmp_path), "CXX": "", "ATTNFUSE_CACHE_DIR": str(tmp_path / "kernels")}
    command, root = [sys.executable, "-c", ELSEWHERE, tmp_path], Path(__file__).parent.parent
    done = subprocess.run(command, env=os.environ | bare, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("cpu Site") == 3 and "cpu Update" in done.stdout
    assert "reference" not in done.stdout


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("way", ["compile", "package"])
def test_inductor_compiles_it(way, tmp_path):
    model = Cached()
    program = exported(model)
    if way == "compile":
        compiled = torch.compile(program.module(), fullgraph=True)
    else:
        path = torch._inductor.aoti_compile_and_package(
            program, package_path=str(tmp_path / "m.pt2")
        )
        compiled = torch._inductor.aoti_load_package(path)
    for x, positions in (inputs(33), inputs(5, 33)):
        torch.testing.assert_close(compiled(x, positions=positions), model(x, positions))
    with probes.ops_run() as names:
        compiled(x, positions=positions)
    assert probes.fused(names) == 1


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_transformers_model(attention):
    from transformers import AutoModelForCausalLM

    name, options = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {"num_hidden_layers": 2, "use_cache": False},
    )
    model = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation=attention, dtype=torch.float32, **options
    )
    short, long = (
        {"input_ids": torch.randint(999, (2, n)), "attention_mask": torch.ones(2, n).long()}
        for n in (9, 70)
    )
    long["attention_mask"][0, 60:] = 0
    program = attnfuse.export(model, (), short, dynamic_shapes={key: {1: LENGTH} for key in short})
    assert own_ops(program)["attention"] == 2
    found, expected = program.module()(**long).logits, model(**long).logits
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("version", range(1, text.VERSION + 1))
def test_a_file_of_each_version_still_runs(reference, version):
    program = torch.export.load(STORED / f"program-{version}.pt2")
    sources = [n.args[0] for n in program.graph.nodes if n.args and isinstance(n.args[0], str)]
    assert len(sources) > 1 and all(s.startswith(f"version({version}); ") for s in sources)
    model, (x, positions) = Cached(), inputs(12)
    model.load_state_dict(program.state_dict)
    torch.testing.assert_close(program.module()(x, positions=positions), model(x, positions))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version(1); ", f"version({text.VERSION + 1}); @ ", "upgrade attnfuse"),
        ("version(1); ", "version(1); import os; ", "malformed"),
        ("version(1); ", 'version(1); # "); abort(); ("\n', "character"),
        ("axis(16)", "axis(17)", "attnfuse"),
    ],
    ids=["newer", "code", "comment", "out of bounds"],
)
def test_loaded_text_is_not_trusted(old, new, message, monkeypatch):
    monkeypatch.setattr(attnfuse.runtime.lowerings, "lowering", lambda name: pytest.fail("lowered"))
    module = torch.export.load(STORED / "program-1.pt2").module()
    for node in module.graph.nodes:
        if node.args and isinstance(node.args[0], str):
            node.update_arg(0, node.args[0].replace(old, new))
    module.recompile()
    x, positions = inputs(12)
    with pytest.raises((ProgramError, IndexError), match=message):
        module(x, positions=positions)
