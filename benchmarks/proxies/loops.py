"""The inner loops of the sm_90 binaries, for causal bfloat16 attention with heads of 128."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from attnfuse.kernels.triton import runtime
from attnfuse.kernels.triton.runtime import Launch
from benchmarks.proxies.driver import recorded


class Loop(NamedTuple):
    """The last three are what a lower count of instructions must not be paid for with."""

    instructions: float  # for each score, over all threads
    spilled: int  # bytes
    stages: int
    waits: int  # on wgmma, in one pass


def measure(change: Callable[[Tensor], Tensor] = lambda s: s, backward: bool = False) -> list[Loop]:
    def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        position = torch.arange(q.shape[2])
        scores = change(q @ k.mT * 0.088).masked_fill(position > position[:, None], -torch.inf)
        return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    torch.compiler.reset()
    shape = (1, 8, 4096, 128)
    inputs = [torch.zeros(shape, dtype=torch.bfloat16, requires_grad=backward) for _ in "qkv"]
    with recorded() as launches:
        out = torch.compile(causal, backend="attnfuse_eager")(*inputs)
        if backward:
            launches.clear()
            torch.autograd.grad(out, inputs, out.detach())
    assert len(launches) == 1 + backward, "the attention kernels were not launched"
    return list(map(full_tile_loop, launches))


def full_tile_loop(launch: Launch) -> Loop:
    """Of the innermost loops with the most exponentials, the shortest. A partial tile's loop may be
    shorter, but then takes only a slice of the tile."""
    binary, tile = runtime.build(launch), launch.arguments[-1]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        dump = subprocess.check_output(command, text=True)
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,5})\*/\s+(.*?);", dump)}
    end = max(at for at, text in code.items() if "EXIT" in text)  # barrier waits lie past it
    jumps = {at: re.search(r"\bBRA\b.*0x(\w+)", text) for at, text in code.items() if at < end}
    spans = [(int(target[1], 16), at) for at, target in jumps.items() if target]
    exps = {
        span: [at for at in code if span[0] <= at <= span[1] and "MUFU.EX2" in code[at]]
        for span in spans
    }
    spans = [span for span in spans if exps[span]]
    inner = [x for x in spans if not any(y != x and x[0] <= y[0] and y[1] <= x[1] for y in spans)]
    top, jump = min(inner, key=lambda span: (-len(exps[span]), span[1] - span[0]))
    loop = [text for at, text in code.items() if top <= at <= jump]
    return Loop(
        len(loop) * binary.metadata.num_warps * 32 / (tile.ROWS.value * tile.KEYS.value),
        int(re.findall(r"STACK:(\d+)", dump)[0]),
        binary.metadata.num_stages,
        sum("WARPGROUP.DEPBAR" in text for text in loop),
    )
