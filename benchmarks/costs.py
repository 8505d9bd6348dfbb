"""What attnfuse costs besides its kernels' time: memory, calls and compilation."""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import attnfuse
from attnfuse import backend
from attnfuse.ir.program import Site
from attnfuse.kernels.geometry import bind
from attnfuse.runtime import launch, ops
from benchmarks import decode, models, variants
from benchmarks.machine import Machine
from benchmarks.memory import peak_memory
from benchmarks.race import OURS, compiled, race

Table = list[list[str]]


def memory(machine: Machine) -> Table:
    """How far one call raises the peak of allocated tensors on a GPU, and of resident memory on a
    CPU. The causal mask is made from `arange`, for 4 heads of 64. t5-small trains with dropout on
    2,048 tokens in, and 2,048 out."""
    causal = _apart("causal", OURS, machine.device)
    ours, eager = (_apart("t5", who, machine.device) for who in (OURS, "eager"))
    return [
        ["work", OURS, "eager"],
        ["causal, 32,768 tokens", _mebibytes(causal), "not run: 16 GiB for the scores alone"],
        [
            "a T5 training step",
            f"{_mebibytes(ours)} ({ours / eager:.2f} of eager)",
            _mebibytes(eager),
        ],
    ]


def fine_tuning(machine: Machine) -> Table:
    """Forward and backward of SmolLM2 on its own loss, at 2,048 tokens in float32. Each contender
    has a process of its own, whose second step is measured. Memory is how far the step raises the
    peak, with the gradients."""
    (ours, seconds), (stock, before) = (
        _apart("fine-tune", who, machine.device) for who in (OURS, "SDPA")
    )
    return [
        ["a step", "after `enable`", "stock, with SDPA", "ratio"],
        ["memory", _mebibytes(ours), _mebibytes(stock), f"**{ours / stock:.2f}**"],
        ["time", f"{seconds:.1f} s", f"{before:.1f} s", f"**{seconds / before:.2f}**"],
    ]


def overhead(machine: Machine) -> Table:
    """Microseconds for a call of `attnfuse::attention` that decodes at 32 keys, and for its kernel
    alone. A set of lengths that is new costs one planning step, which all the layers share."""
    q, k = torch.randn(1, 32, 1, 128), torch.randn(1, 8, 32, 128)
    with mock.patch.object(launch, "attention", wraps=launch.attention) as spy:
        compiled(decode.attend, OURS)(q, k, k.clone())
    call = program, tensors, ints, _ = spy.call_args.args
    site, out = launch.parse(program, Site), ops.attention(*call)

    def plan() -> Any:
        return launch.prepare(site, bind(site, tensors, ints), None)

    kernel = functools.partial(plan().kernel, tensors, None, out, None)
    steps = {"op": lambda: ops.attention(*call), "kernel": kernel, "planning": plan}
    op, alone, planning = (t * 1e6 for t in race("a call", steps, unlike=steps).seconds.values())
    times = [f"{time:.1f}" for time in (op, alone, op - alone, planning)]
    return [["op", "kernel", "the op's own cost", "planning"], times]


def compile_time(machine: Machine) -> Table:
    """The first call of SmolLM2 with eager attention on 512 tokens, in a new process. A warm start
    finds the caches of a cold one."""
    table = [["backend", "cold", "of which recognition", "warm"]]
    for who in (OURS, "inductor"):
        with tempfile.TemporaryDirectory() as caches:
            (cold, passes), (warm, _) = (
                _apart("compile", who, machine.device, caches) for _ in "cw"
            )
        share = f"{passes:.1f} s ({passes / cold:.0%})" if who == OURS else ""
        table.append([who, f"{cold:.1f} s", share, f"{warm:.1f} s"])
    return table


def _mebibytes(count: float) -> str:
    return f"{count / 2**20:,.0f} MiB"


def _apart(job: str, who: str, device: str, caches: str | None = None) -> Any:
    return apart(__name__, [job, who, device], caches)


def apart(module: str, arguments: list[str], caches: str | None = None) -> Any:
    """What a module prints last when it is run in a new process, with its caches in a folder."""
    names = ("TORCHINDUCTOR_CACHE_DIR", "ATTNFUSE_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")
    environment = os.environ | dict.fromkeys(names if caches else (), caches or "")
    command = [sys.executable, "-m", module, *arguments]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def _second_calls_peak(run: Callable[[], Any]) -> int:
    run()
    return peak_memory(run, torch.get_default_device().type)[1]


def _causal(who: str) -> int:
    attend = compiled(variants.make("causal", 1, 4, 32768).plain, who)
    return _second_calls_peak(functools.partial(attend, *torch.randn(3, 1, 4, 32768, 64)))


def _t5(who: str) -> int:
    model = models.load("google-t5/t5-small", "eager", "AutoModelForSeq2SeqLM").train()
    forward, ids = compiled(model, who) if who == OURS else model, torch.randint(9, 999, (1, 2048))

    def step() -> None:
        forward(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    return _second_calls_peak(step)


def _fine_tune(who: str) -> tuple[int, float]:
    model = models.load(models.SMOLLM, "sdpa").train()
    if who == OURS:
        attnfuse.hf.enable(model)
    ids, times = torch.randint(9, 999, (1, 2048)), []

    def step() -> None:
        start = time.perf_counter()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()
        times.append(time.perf_counter() - start)

    return _second_calls_peak(step), times[-1]


@torch.no_grad()
def _compile(who: str) -> tuple[float, float]:
    spent, rewrite = [], backend.rewrite

    def timed(*args: Any) -> Any:
        start = time.perf_counter()
        outcome = rewrite(*args)
        spent.append(time.perf_counter() - start)
        return outcome

    backend.rewrite = timed
    model, start = models.load(models.SMOLLM, "eager"), time.perf_counter()
    compiled(model, who)(torch.randint(1000, (1, 512)), use_cache=False)
    return time.perf_counter() - start, sum(spent)


if __name__ == "__main__":
    if sys.argv[3] != "cpu":
        torch.set_default_device(sys.argv[3])
    jobs: dict[str, Any] = {
        "causal": _causal,
        "t5": _t5,
        "fine-tune": _fine_tune,
        "compile": _compile,
    }
    print(json.dumps(jobs[sys.argv[1]](sys.argv[2])))
