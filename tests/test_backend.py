import cProfile
import pstats
import shutil
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

import attnfuse
from attnfuse.compat import inductor
from attnfuse.options import Options
from attnfuse.passes.rewrite import graph
from attnfuse.runtime import ops
from tests.compare import assert_same, compare
from tests.probes import fused, graphs_compiled, largest_allocation, ops_run, unfreed_bytes

ROOT = Path(__file__).parent.parent


def causal(q, k, v):
    position = torch.arange(q.shape[-2], device=q.device)
    scores = (q @ k.mT / 4).masked_fill(position > position[:, None], -torch.inf)
    return scores.softmax(-1) @ v


def with_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def qkv(batch=2, length=70, size=16, dtype=torch.float32):
    return [torch.randn(batch, 3, length, size).to(dtype) for _ in range(3)]


def python(code, **options):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, **options
    ).stdout


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_lowering_runs_under_inductor(kernel, device, dtype):
    args = [x.to(device) for x in qkv(dtype=dtype)]
    assert compare(causal, *args, backend="attnfuse").sites == 1


def test_no_score_matrix_is_made():
    args, compiled = qkv(batch=1, length=2048), torch.compile(causal, backend="attnfuse")
    compiled(*args)
    assert largest_allocation(lambda: causal(*args)) >= 3 * 2048 * 2048 * 4
    assert largest_allocation(lambda: compiled(*args)) <= args[0].nbytes


def test_one_graph_serves_every_batch_and_length():
    compiled = torch.compile(causal, backend="attnfuse", dynamic=True)
    for batch, length in ((2, 70), (5, 7), (3, 300)):
        args = qkv(batch, length)
        assert_same(compiled(*args), causal(*args))
    assert graphs_compiled() == 1


@pytest.mark.parametrize("settings", [{"mode": "reduce-overhead"}, {"options": {"cpp.threads": 1}}])
def test_inductors_settings_pass_through(settings, monkeypatch):
    seen, compile_ = [], inductor.compile_graph
    monkeypatch.setattr(inductor, "compile_graph", lambda *a: seen.append(a[2]) or compile_(*a))
    assert compare(causal, *qkv(), backend="attnfuse", **settings).sites == 1
    assert seen[0].get("triton.cudagraphs") or seen[0]["cpp.threads"] == 1


@pytest.mark.parametrize("backend", ["attnfuse", "attnfuse_eager"])
@pytest.mark.parametrize(
    "settings, message",
    [
        ({"options": {"strct": True}}, "unknown option 'strct'. Did you mean 'strict'"),
        ({"options": {"strict": "yes"}}, "must be True or False"),
        ({"mode": "fastest"}, "fastest"),
    ],
)
def test_a_bad_option_is_named(backend, settings, message):
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(causal, backend=backend, **settings)(*qkv())


def test_an_unknown_lowering_is_named(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "cuda")
    with pytest.raises(ValueError, match="not 'cuda'"):
        torch.compile(causal, backend="attnfuse_eager")(*qkv())


def test_strict_mode_refuses_unfused_attention_but_not_a_classifier():
    strict = {"backend": "attnfuse_eager", "options": {"strict": True}}
    with pytest.raises(BackendCompilerFailed, match="weights leave the graph") as caught:
        torch.compile(with_weights, **strict)(*qkv())
    assert isinstance(caught.value.inner_exception, attnfuse.UnfusedAttention)
    compare(lambda x, w: (x @ w).softmax(-1), torch.randn(4, 8), torch.randn(8, 3), **strict)


def test_a_router_is_not_attention():
    gate = nn.Linear(8, 6)

    def route(x, experts):
        return (gate(x).topk(2).values.softmax(-1)[..., None] * experts).sum(1)

    compare(route, torch.randn(5, 8), torch.randn(5, 2, 8), options={"strict": True})


@pytest.mark.parametrize("stage", ["capture", "make_plan", "Splicer"])
def test_an_internal_error_leaves_the_graph_as_it_was(stage, monkeypatch):
    monkeypatch.setattr(graph, stage, lambda *args, **kwargs: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as warned:
        assert compare(causal, *qkv()).sites == 0
    assert sum("attnfuse" in str(warning.message) for warning in warned) == 1
    with pytest.warns(RuntimeWarning):
        assert "ZeroDivisionError" in attnfuse.explain(causal)(*qkv()).errors[0]
    with pytest.raises(BackendCompilerFailed, match="ZeroDivisionError"):
        torch.compile(causal, backend="attnfuse_eager", options={"strict": True})(*qkv())


def test_a_site_past_a_limit_is_declined():
    (site,) = attnfuse.explain(causal)(*qkv(1, 4, size=1025)).left_alone
    assert "limit of 1024" in site.reason
    assert compare(causal, *qkv(1, 4, size=1024)).sites == 1


@pytest.mark.parametrize("grad", [False, True])
def test_pytorchs_own_layers_fuse(grad):
    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0, batch_first=True).eval()
    padding = torch.arange(20) >= torch.tensor([[20], [13]])
    x = torch.randn(2, 20, 32)
    assert compare(lambda x: layer(x, src_key_padding_mask=padding), x, grad=grad).sites == 1


def test_autocast():
    def attend(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return causal(q, k, v) + F.scaled_dot_product_attention(q, k, v)

    assert compare(attend, *qkv(), backend="attnfuse", grad=True).sites == 2


def test_inductors_code_skips_the_dispatcher_unless_it_is_watched(monkeypatch):
    op, calls, args = ops.attention, [], qkv()
    compiled = torch.compile(causal, backend="attnfuse")
    compiled(*args)
    dispatch = op._op
    monkeypatch.setattr(op, "_op", lambda *a: calls.append(a) or dispatch(*a))
    assert_same(compiled(*args), causal(*args))
    assert not calls
    with ops_run() as names:
        compiled(*args)
    assert len(calls) == fused(names) == 1


# In torch 2.11, each call sets this for all threads, and may leave it set.
@torch._dynamo.config.patch(assume_static_by_default=True)
def test_calls_from_several_threads():
    compiled, found = torch.compile(causal, backend="attnfuse", dynamic=True), {}
    jobs = [qkv(2, 40 + n) for n in range(8)]
    compiled(*jobs[0])

    def work(n):
        found[n] = [compiled(*jobs[n]) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(n,)) for n in range(len(jobs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for n, job in enumerate(jobs):
        assert_same(found[n], [causal(*job)] * 20)


@pytest.mark.slow
@torch.no_grad()
def test_ten_thousand_decode_steps_compile_nothing_and_keep_memory_flat(tmp_path, monkeypatch):
    def step(q, cache, position):
        cache[:, position : position + 1] = q
        keys = cache[:, : position + 1]
        return (q @ keys.mT).softmax(-1) @ keys

    compiled = torch.compile(step, backend="attnfuse", dynamic=True)
    q, cache = torch.randn(2, 1, 16), torch.zeros(2, 13_000, 16)

    def run(positions):
        for position in positions:
            compiled(q, cache, position)
        return tracemalloc.get_traced_memory()[1]

    run(range(2, 10))
    graphs = graphs_compiled()
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: pytest.fail("a compiler was started"))
    tracemalloc.start()
    try:
        early, late = run(range(10, 2000)), run(range(2000, 12_000))
    finally:
        tracemalloc.stop()
    assert graphs_compiled() == graphs
    assert late - early < 2**20  # of Python's own objects
    assert unfreed_bytes(lambda: run(range(12_000, 12_600))) == 0


def test_training_steps_free_every_tensor():
    args, compiled = [x.requires_grad_() for x in qkv()], torch.compile(causal, backend="attnfuse")

    def step():
        return torch.autograd.grad(compiled(*args).sum(), args)

    kept = [step()]
    assert unfreed_bytes(lambda: kept.append(step())) == 3 * args[0].nbytes
    assert unfreed_bytes(lambda: [step()[0].shape for _ in range(5)]) == 0


SECOND_PROCESS = """
import torch
from torch._dynamo.utils import counters

def attend(q, k, v):
    return (q @ k.mT).softmax(-1) @ v

q = torch.randn(2, 3, 70, 16, requires_grad=True)
torch.compile(attend, backend="attnfuse", options={"dump": "dump"})(q, q, q).sum().backward()
print(counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""


@pytest.mark.slow
def test_a_second_process_hits_the_caches_and_still_dumps(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("ATTNFUSE_CACHE_DIR", str(tmp_path / "kernels"))

    def kernels():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("kernels/**/*.so")}

    assert python(SECOND_PROCESS, cwd=tmp_path).split()[0] == "0"
    built = kernels()
    (tmp_path / "dump" / "index.html").unlink()
    assert python(SECOND_PROCESS, cwd=tmp_path).split() == ["1", "0"]
    assert built and kernels() == built
    assert (tmp_path / "dump" / "index.html").exists()


WITHOUT_A_COMPILER = """
import torch, warnings

def attend(q):
    return (q @ q.mT).softmax(-1) @ q + 1

q = torch.randn(2, 70, 16)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    torch.testing.assert_close(torch.compile(attend, backend="attnfuse")(q), attend(q))
print(*(w.message for w in caught if "attnfuse" in str(w.message)), sep="\\n")
"""


def test_without_a_compiler_each_program_warns_once_and_is_right(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("ATTNFUSE_CACHE_DIR", str(tmp_path / "kernels"))
    warnings = python(WITHOUT_A_COMPILER).splitlines()
    assert len(set(warnings)) == len(warnings) > 0
    assert all("install g++" in warning for warning in warnings)


@pytest.mark.slow
def test_the_passes_work_grows_linearly_with_the_layers():
    def calls(layers):
        def model(x, pool, position):
            for layer in range(layers):
                pool[layer].index_copy_(2, position, x)
                x = (x @ pool[layer].mT).softmax(-1) @ pool[layer] + x
            return x

        def backend(module, inputs):
            assert (
                len(
                    profile.runcall(attnfuse.backend.transform, module, Options())
                    .rewrites[0]
                    .plan.fusions
                )
                == layers
            )
            return lambda *args: args[:1]

        profile, args = cProfile.Profile(), (torch.ones(1, 2, 1, 8), torch.ones(layers, 1, 2, 9, 8))
        torch.compile(model, backend=backend, dynamic=False)(*args, torch.tensor([3]))
        return pstats.Stats(profile).total_calls

    calls(2)  # what happens only once
    assert calls(300) <= 11 * calls(30)


FROM_A_WHEEL = """
import sys, torch
assert "attnfuse" not in sys.modules
q = torch.randn(2, 70, 16)
attend = lambda q: (q @ q.mT).softmax(-1) @ q
torch.compile(attend, backend="attnfuse_eager", options={"dump": "."})(q)
print(sys.modules["attnfuse"].__file__)
"""


@pytest.mark.slow
def test_the_wheel_is_found_by_its_entry_point_and_builds_its_kernels(tmp_path, monkeypatch):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "attnfuse", source / "attnfuse")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source]
    subprocess.run(install, check=True)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("ATTNFUSE_CACHE_DIR", str(tmp_path / "kernels"))
    assert python(FROM_A_WHEEL, cwd=tmp_path).startswith(str(site))
    assert "1 of 1 attention sites fused" in (tmp_path / "report.txt").read_text()
