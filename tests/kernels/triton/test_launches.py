"""The host's side of a launch on a GPU, which needs neither the GPU nor the compiler."""

import pytest
import torch
from triton.runtime.errors import OutOfResources

from attnfuse.kernels.triton import autotune, runtime, tuning
from attnfuse.kernels.triton.site_code import run_first_that_fits
from tests.kernels.triton.ahead_of_time import GPUS, launches
from tests.kernels.triton.jobs import JOBS

HOPPER = GPUS["sm_90"][1]
TILES = tuning.choose("sm_90", "prefill", 128, half=True, extra_tiles=False)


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


def test_tiles_that_do_not_fit_are_tried_once(monkeypatch):
    tried = []

    def run(tiles, device):
        tried.append(tiles.stages)
        if tiles.stages > 1:
            raise OutOfResources(2, 1, "shared memory")

    monkeypatch.setattr(runtime, "run", run)
    candidates = tuning.fallbacks(TILES)
    for _ in range(2):
        run_first_that_fits(candidates, lambda tiles: tiles, torch.device("cpu"))
    assert tried == [3, 2, 1, 1]


def test_autotuning_remembers_the_fastest_that_fits(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNFUSE_CACHE_DIR", str(tmp_path))
    candidates = tuning.neighbours(TILES)

    def time(tiles):
        if tiles.stages > TILES.stages:
            raise OutOfResources(2, 1, "shared memory")
        return 1 / (tiles.other * tiles.stages**3)

    winner = autotune.fastest("a problem", candidates, time)
    assert (winner.other, winner.stages) == (2 * TILES.other, TILES.stages)
    assert autotune.fastest("a problem", candidates, lambda _: pytest.fail("timed again")) == winner
    assert autotune.fastest("another problem", candidates, lambda _: 1.0) == TILES
    for entry in tmp_path.iterdir():
        entry.write_text("damaged")
    assert autotune.fastest("a problem", candidates, lambda _: 1.0) == TILES
