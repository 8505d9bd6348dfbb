"""What `pytest -m gpu` runs of the kernels: each of them, and what only a real device shows.

Nearly every case compiles a binary of its own, so this is a selection. On a machine with a GPU,
the tests one folder up run there too.
"""

import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

from attnfuse.kernels.triton.device import primitives
from tests import simulated_gpu
from tests.kernels import programs, test_gradients, test_update
from tests.kernels.decode_step import DecodeStep
from tests.kernels.programs import BF16, E4M3, F16, F32, Shape, assert_accurate

# On CPU tensors: `make gpu` in the interpreter, or the simulated GPU under a CPU build of torch.
REHEARSAL = os.environ.get("ATTNFUSE_REHEARSAL") == "1" or (
    simulated_gpu.CAPABILITY and not torch.cuda.is_available()
)
needs_a_gpu = pytest.mark.skipif(REHEARSAL or not torch.cuda.is_available(), reason="no GPU")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernel"), *[needs_a_gpu] * (not REHEARSAL)]
GPU = torch.device("cpu" if REHEARSAL else "cuda")


def half(queries=200, keys=333, size=128):
    return Shape(queries, keys, batch=2, heads=2, size=size, dtype=BF16)


# The float32 cases would fail by a wide margin in tf32.
TRAINED = {
    "f32": lambda: programs.causal(Shape(200, 333, size=80, value_size=48)),
    "f16": lambda: programs.causal(Shape(200, 333, size=64, dtype=F16)),
    "bf16": lambda: programs.causal(half()),
    "ungrouped": lambda: programs.causal(Shape(200, 333, group=1, size=128, dtype=BF16)),
    "minimum": lambda: programs.boolean_mask(half(), torch.finfo(BF16).min, empty_rows=True),
    "table": lambda: programs.relative_table(Shape(batch=2)),
    "sinks": lambda: programs.sinks(half()),
    "dropout": lambda: programs.dropout(half(70, 150, 64)),
}
CASES = TRAINED | {
    "256": lambda: programs.causal(half(size=256)),
    "576": lambda: programs.causal(Shape(size=576, value_size=512, dtype=BF16)),
    "odd-heads": lambda: programs.causal(half(size=72)),
    "window": lambda: programs.window(half()),
    "soft_cap": lambda: programs.soft_cap(half()),
    "documents": lambda: programs.documents(half()),
    "two_products": lambda: programs.two_products(half(), 64),
    "paged": lambda: programs.paged(half()),
    "paged-decode": lambda: programs.paged(half(1, 3000)),
    "f32-decode": lambda: programs.causal(Shape(1, 3000, dtype=F32)),
    "fp8-decode": lambda: programs.fp8(half(1, 3000)),
    "ragged": lambda: programs.ragged([(1, 70), (0, 5), (66, 66), (5, 130)], BF16, size=128),
}


@pytest.mark.parametrize("name", CASES)
def test_attention(name):
    CASES[name]().check(GPU)


@pytest.mark.parametrize("name", TRAINED)
def test_gradients_match(name):
    test_gradients.check(TRAINED[name](), GPU)


def test_saturated_rows():
    test_gradients.test_saturated_rows_give_their_scores_no_gradient(GPU, programs.causal)


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_casts(dtype):
    test_update.test_casts_are_those_of_tensor_to(GPU, dtype)


@triton.jit
def _divide(quotients, rests, START: tl.constexpr, DIVISOR: tl.constexpr):
    i = tl.arange(0, 256)
    tl.store(quotients + i, primitives.floor_divide(i + START, tl.full((), DIVISOR, tl.int32)))
    tl.store(rests + i, primitives.remainder(i + START, tl.full((), DIVISOR, tl.int32)))


def test_negative_integers_are_divided_as_in_python():
    """One warp, so that a thread holds neighbours, which Triton may take to share a quotient."""
    quotients, rests = torch.zeros(2, 256, dtype=torch.int32, device=GPU)
    for start, divisor in ((-128, 32), (-128, -32), (-512, 8), (-100, 7), (-(2**31), 32)):
        _divide[(1,)](quotients, rests, start, divisor, num_warps=1)
        expected = [divmod(start + i, divisor) for i in range(256)]
        assert list(zip(quotients.tolist(), rests.tolist())) == expected


def test_a_request_has_the_same_bits_in_any_batch():
    alone = programs.ragged([(1, 1200)], BF16, invariant=True)
    among = programs.ragged([(70, 90), (1, 1200)], BF16, invariant=True)
    assert torch.equal(alone.run(GPU)[0], among.run(GPU)[70])


def test_a_step_writes_the_cache_and_attends():
    step = DecodeStep(GPU, pages=200)
    assert_accurate(step().cpu(), *step.expected())


@needs_a_gpu
def test_a_step_is_captured_in_a_cuda_graph():
    """Capture also fails if anything waits for the device."""
    step, graph = DecodeStep(GPU, pages=200), torch.cuda.CUDAGraph()
    step()  # compiles
    with torch.cuda.graph(graph):
        out = step()
    for _ in range(3):
        step.advance()
        graph.replay()
        assert_accurate(out.cpu(), *step.expected())


def test_a_cache_beyond_32_bits():
    if not REHEARSAL and torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("it needs 10 GiB of free memory")
    step = DecodeStep(GPU, pages=DecodeStep.PAGES_BEYOND_32_BITS)
    assert_accurate(step().cpu(), *step.expected())


@needs_a_gpu
@pytest.mark.parametrize("indices", ["table", "slots"])
def test_an_index_out_of_range_fails_an_assertion(indices, pytestconfig):
    """In a process of its own, which cannot use the GPU afterwards."""
    script = f"""
import torch
from tests import simulated_gpu
from tests.kernels.decode_step import DecodeStep
simulated_gpu.install()
step = DecodeStep(torch.device("cuda"), pages=200)
step()
torch.cuda.synchronize()
print("in range", flush=True)
step.{indices}[0] = 10**6
step()
torch.cuda.synchronize()
"""
    command, root = [sys.executable, "-c", script], pytestconfig.rootpath
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)
    assert "in range" in done.stdout, done.stderr
    assert done.returncode != 0
    assert "attnfuse: an index is out of range" in done.stdout + done.stderr


@needs_a_gpu
def test_autotuning_times_real_launches(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNFUSE_AUTOTUNE", "1")
    monkeypatch.setenv("ATTNFUSE_CACHE_DIR", str(tmp_path))
    programs.attention(half(1, 100, 64)).check(GPU)
    assert len(list(tmp_path.glob("tiles-*"))) == 1
