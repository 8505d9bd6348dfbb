"""The simulator finds the faults planted in these kernels, and passes their right forms."""

import pytest
import torch
import triton
import triton.language as tl

from tests.simulated_gpu import CAPABILITY

pytestmark = pytest.mark.skipif(not CAPABILITY, reason="test_runs.py runs these in the simulator")
DEVICE = "cuda" if torch.version.cuda else "cpu"


def numbers(count=128):
    return torch.arange(count, dtype=torch.int32, device=DEVICE)


@triton.jit
def fill(out, value, start, COUNT: tl.constexpr):
    tl.store(out + start + tl.arange(0, COUNT), value * tl.program_id(0))


@triton.jit
def reverse(scratch, out, WAITS: tl.constexpr):
    i = tl.arange(0, 128)
    tl.store(scratch + i, i + 1000)
    if WAITS:
        tl.debug_barrier()
    tl.store(out + i, tl.load(scratch + 127 - i))


@triton.jit
def assembly(source, out, TEXT: tl.constexpr):
    """Thread i runs the text, with $1 = i and $2 = the address of source[i]. $0 goes to out[i]."""
    i = tl.arange(0, 128)
    inputs = [i, (source + i).to(tl.int64)]
    tl.store(out + i, tl.inline_asm_elementwise(TEXT, "=r,r,l", inputs, tl.int32, False, 1))


def run_assembly(text):
    """It has 512 bytes of shared memory. `mine` and `mirror` are places i and 127 - i there."""
    places = ".shared .b8 area[512]; mov.u32 mine, area; mad.lo.s32 mirror, $1, -4, mine;"
    places += "add.s32 mirror, mirror, 508; mad.lo.s32 mine, $1, 4, mine;"
    source, out = numbers(256)[:128], numbers()  # so that `out` cannot follow at once
    binary = assembly.warmup(source, out, f"{{ .reg .b32 mine, mirror; {places} {text} }}", grid=())
    binary.packed_metadata = (*binary.packed_metadata[:2], 512, *binary.packed_metadata[3:])
    binary[1, 1, 1](source, out, None)
    return out.tolist()


def test_two_programs_that_write_one_place_race_unless_they_agree():
    out = numbers()
    fill[(4,)](out, 0, 0, 128)
    assert not out.any()
    with pytest.raises(RuntimeError, match="race in global memory: two values"):
        fill[(4,)](out, 5, 0, 128)


def test_reading_another_warps_write_needs_a_barrier():
    out = numbers()
    reverse[(1,)](numbers(), out, True)
    assert out.tolist() == list(range(1127, 999, -1))
    with pytest.raises(RuntimeError, match="race in global memory: a read"):
        reverse[(1,)](numbers(), out, False)


def test_shared_memory_needs_a_barrier_too():
    text = "st.shared.b32 [mine], $1; {} ld.shared.b32 $0, [mirror];"
    assert run_assembly(text.format("bar.sync 0;")) == list(range(127, -1, -1))
    with pytest.raises(RuntimeError, match="race in shared memory"):
        run_assembly(text.format(""))


@pytest.mark.parametrize("start", [-4, 4])
def test_a_store_outside_the_tensor(start):
    around = numbers(256)
    with pytest.raises(RuntimeError, match="outside the kernel's tensors"):
        fill[(1,)](around[64:192], 0, start, 128)
    assert around[:64].tolist() + around[192:].tolist() == [*range(64), *range(192, 256)]


@pytest.mark.parametrize(
    "text, fault",
    [
        ("ld.global.b32 $0, [$2+4];", "outside the kernel's tensors"),
        ("ld.global.nc.b32 $0, [$2+4];", "outside the kernel's tensors"),
        ("ld.shared.b32 $0, [mine+4];", "shared address out of range"),
        ("ld.global.b32 $0, [$2+1];", "misaligned global address"),
        ("ld.shared.b32 $0, [mine+1];", "misaligned shared address"),
    ],
)
def test_a_load_from_a_wrong_address(text, fault):
    with pytest.raises(RuntimeError, match=fault):
        run_assembly(text)


def test_unwritten_shared_memory_is_poison():
    run_assembly("st.shared.b32 [mine], $1; mov.b32 $0, 0;")  # an earlier launch leaves nothing
    assert run_assembly("ld.shared.b32 $0, [mine];") == [-1] * 128


@pytest.mark.skipif(DEVICE == "cpu", reason="only a CUDA build allocates on the device")
def test_unwritten_global_memory_is_poison():
    torch.cuda.empty_cache()
    assert torch.empty(2**24, device=DEVICE).isnan().all()


@pytest.mark.skipif(CAPABILITY < 80, reason="this GPU has no asynchronous copies")
def test_a_copy_arrives_only_when_it_is_awaited():
    text = "cp.async.ca.shared.global [mine], [$2], 4; {} ld.shared.b32 $0, [mine];"
    assert run_assembly(text.format("cp.async.wait_all;")) == list(range(128))
    assert run_assembly(text.format("")) == [-1] * 128


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("add.rn.f32.f16 x, h, x;", lambda i: i + i),
        ("fma.rn.f32.f16 x, h, h, x;", lambda i: i * i + i),
    ],
)
def test_operands_of_two_types(text, expected):
    before = ".reg .f32 x; .reg .b16 h; cvt.rn.f32.s32 x, $1; cvt.rn.f16.f32 h, x;"
    assert run_assembly(f"{before} {text} cvt.rzi.s32.f32 $0, x;") == [*map(expected, range(128))]


@pytest.mark.parametrize("grid", [(1, 65536), (1, 1, 65536)])
def test_a_grid_past_the_limit(grid):
    with pytest.raises(RuntimeError, match="the grid is too large"):
        fill[grid](numbers(), 0, 0, 128)


def test_more_threads_than_a_program_may_have():
    with pytest.raises(triton.OutOfResources, match="threads"):
        fill[(1,)](numbers(), 0, 0, 128, num_warps=64)


@pytest.mark.parametrize(
    "text", ["brev.b32 $0, $1;", "add.cc.u32 $0, $1, $1;", "mov.u32 $0, %clock;"]
)
def test_an_instruction_that_it_lacks_is_an_error(text):
    with pytest.raises(RuntimeError, match="the simulator lacks"):
        run_assembly(text)


@pytest.mark.skipif(DEVICE == "cpu", reason="only a CUDA build has graphs")
class TestGraphs:
    def test_a_capture_runs_nothing_and_a_replay_reads_new_contents(self):
        x, scratch, out, graph = numbers(), numbers(), numbers(), torch.cuda.CUDAGraph()
        reverse[(1,)](numbers(), numbers(), True)
        with torch.cuda.graph(graph):
            reverse[(1,)](scratch, out, True)
            total = out.add_(x) * 2
        assert out.tolist() == list(range(128))
        x.add_(1)
        graph.replay()
        assert total.tolist() == [2 * 1128] * 128

    @pytest.mark.parametrize(
        "wait", [lambda x: x.sum().item(), lambda x: x[x > 3], torch.Tensor.cpu]
    )
    def test_a_wait_during_a_capture_is_an_error(self, wait):
        x = numbers()
        with (
            pytest.raises(RuntimeError, match="capturing"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            wait(x)
