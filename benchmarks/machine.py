"""What the machine is, and how fast it can multiply and read."""

import platform
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from attnfuse.kernels.cpu import isa
from benchmarks import limits


@dataclass(frozen=True)
class Machine:
    device: str
    name: str
    flops: float  # float32 multiply-adds on a CPU, a bfloat16 matrix product on a GPU
    bandwidth: float

    @property
    def dtype(self) -> torch.dtype:
        """What most rows are measured in."""
        return torch.float32 if self.device == "cpu" else torch.bfloat16

    def __str__(self) -> str:
        kind = "fp32 multiply-add" if self.device == "cpu" else "bf16 matrix product"
        return (
            f"{self.name}, torch {torch.__version__}. Measured in the same run: {kind} peak "
            f"{self.flops / 1e9:,.0f} GFLOP/s, read bandwidth {self.bandwidth / 1e9:,.1f} GB/s."
        )


def measure(device: str) -> Machine:
    return _cpu() if device == "cpu" else _gpu()


def _best_rate(amount: float, work: Callable[[], object]) -> float:
    def rate() -> float:
        start = time.perf_counter()
        work()
        return amount / (time.perf_counter() - start)

    return max(rate() for _ in range(12))


def _cpu() -> Machine:
    threads, data = torch.get_num_threads(), torch.ones(2**27)
    flops = _best_rate(2e9 * threads, limits.computing(2e9 * threads))
    bandwidth = _best_rate(data.nbytes, limits.reading([data]))
    instructions = isa.chosen().name.upper()
    return Machine("cpu", f"{_cpu_name()}, {instructions}, {threads} threads", flops, bandwidth)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"(?m)^(.+?)\s*: (.*)$", info.read_text() if info.exists() else ""))
    if "model name" not in facts:
        return platform.machine()
    return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"


def _gpu() -> Machine:
    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    data = torch.ones(2**29, device="cuda")

    def ten_times(run: Callable[[], object]) -> None:
        for _ in range(10):
            run()
        torch.cuda.synchronize()

    flops = _best_rate(10 * 2 * 8192**3, lambda: ten_times(lambda: square @ square))
    bandwidth = _best_rate(10 * data.nbytes, lambda: ten_times(data.sum))
    return Machine("cuda", torch.cuda.get_device_name(), flops, bandwidth)
