"""The host's side of a launch on a GPU, which needs neither the GPU nor the compiler."""

from types import SimpleNamespace

import pytest
import torch
from triton.runtime.errors import OutOfResources

from attnfuse.compat.faults import triton_interpreter
from attnfuse.kernels.lowering import Unavailable
from attnfuse.kernels.triton import autotune, tuning
from attnfuse.kernels.triton.fallback import Fallbacks
from attnfuse.kernels.triton.runtime import Launch
from tests.kernels.triton.ahead_of_time import GPUS, launches
from tests.kernels.triton.jobs import JOBS

HOPPER, CPU = GPUS["sm_90"][1], torch.device("cpu")
TILES = tuning.choose("sm_90", "prefill 128", tma=False, extra_tiles=False)


@pytest.mark.parametrize(
    "name, kernels",
    [
        ("ragged-decode", ["verify", "attend", "merge"]),
        ("minimum-prefill", ["attend"]),
        ("table-backward", ["row_gradients", "key_gradients"]),
        ("summary", ["summarise"]),
        ("update-fp8", ["verify", "write"]),
    ],
)
def test_the_host_reads_no_tensor(name, kernels):
    """Meta tensors have no contents, so whatever would wait for the device raises."""
    program, tensors, *rest = JOBS[name]()
    found = launches((program, [t.to("meta") for t in tensors], *rest), HOPPER)
    assert [launch.kernel.fn.__name__ for launch in found] == kernels


@pytest.mark.parametrize("name", ["prefill-f32-64", "backward-f32-64"])
@pytest.mark.parametrize("setting, precision", [("none", "ieee"), ("tf32", "tf32")])
def test_tf32_follows_pytorchs_setting(name, setting, precision):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, setting
    try:
        found = launches(JOBS[name](), HOPPER)
    finally:
        matmul.fp32_precision = before
    assert {launch.arguments[-1].PRECISION for launch in found} == {precision}


class Kernel:
    """As Triton's: it compiles and loads at a launch, or when asked. Its argument is the stages."""

    fn = SimpleNamespace(__name__="attend")

    def __init__(self, compiles=9, fits=9, launch_error=None):
        self.compiles, self.fits, self.launch_error, self.tried = compiles, fits, launch_error, []

    def warmup(self, stages, **_):
        if stages > self.compiles:
            raise RuntimeError("PassManager::run failed")
        self.stages = stages
        return self

    def __getitem__(self, grid):
        if self.stages > self.fits:
            raise OutOfResources(2, 1, "shared memory")

    def run(self, stages, grid, **_):
        self.tried.append(stages)
        self.warmup(stages)[grid]
        if self.launch_error:
            raise self.launch_error

    def launches(self, tiles):
        return [Launch(self, (1,), (tiles.stages,))]


@pytest.fixture
def fallbacks(monkeypatch):
    monkeypatch.setattr(triton_interpreter, "ACTIVE", False)
    monkeypatch.setattr(Fallbacks, "warned", False)
    return Fallbacks(TILES)


@pytest.mark.parametrize("limit, reason", [("compiles", "PassManager"), ("fits", "shared memory")])
def test_tiles_that_fail_are_tried_once_and_warn_once(fallbacks, limit, reason):
    kernel = Kernel(**{limit: 1})
    with pytest.warns(RuntimeWarning, match=f"smaller tiles.*attend.*{reason}") as warned:
        for _ in range(2):
            fallbacks.run(kernel.launches, CPU)
    assert (kernel.tried, len(warned)) == ([3, 2, 1, 1], 1)


def test_after_the_smallest_tiles_the_lowering_is_unavailable(fallbacks):
    kernel = Kernel(compiles=0)
    for _ in range(2):
        with pytest.raises(Unavailable, match="PassManager"):
            fallbacks.run(kernel.launches, CPU)
    assert kernel.tried == [3, 2, 1, 1]


def test_a_launch_that_fails_is_no_reason_for_other_tiles(fallbacks):
    kernel = Kernel(launch_error=RuntimeError("device-side assert triggered"))
    with pytest.raises(RuntimeError, match="device-side"):
        fallbacks.run(kernel.launches, CPU)
    assert kernel.tried == [3]


def test_autotuning_remembers_the_fastest_that_fits(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNFUSE_CACHE_DIR", str(tmp_path))
    candidates = tuning.neighbours(TILES)

    def time(tiles):
        if tiles.stages > TILES.stages:
            raise Unavailable("it does not fit")
        return 1 / (tiles.other * tiles.stages**3)

    winner = autotune.fastest("a problem", candidates, time)
    assert (winner.other, winner.stages) == (2 * TILES.other, TILES.stages)
    assert autotune.fastest("a problem", candidates, lambda _: pytest.fail("timed again")) == winner
    assert autotune.fastest("another problem", candidates, lambda _: 1.0) == TILES
    for entry in tmp_path.iterdir():
        entry.write_text("damaged")
    assert autotune.fastest("a problem", candidates, lambda _: 1.0) == TILES
