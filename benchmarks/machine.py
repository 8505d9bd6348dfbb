"""What the machine is, and how fast it can multiply and read."""

import ctypes
import os
import platform
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch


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


def _best_rate(work: Callable[[], float]) -> float:
    def rate() -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    return max(rate() for _ in range(12))


def _cpu() -> Machine:
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("limits.cpp"), f"{folder}/limits.so"
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    library.multiply_add.restype = library.stream.restype = ctypes.c_double
    threads, sink, data = torch.get_num_threads(), (ctypes.c_float * 3)(0.5, 1), torch.ones(2**28)
    start, count = ctypes.c_void_p(data.data_ptr()), ctypes.c_int64(len(data))
    flops = _best_rate(lambda: library.multiply_add(ctypes.c_int64(2**25), threads, sink))
    bandwidth = _best_rate(lambda: library.stream(start, count, threads, sink))
    instructions = torch.backends.cpu.get_cpu_capability()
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

    def repeated(run: Callable[[], object], amount: float) -> float:
        for _ in range(10):
            run()
        torch.cuda.synchronize()
        return 10 * amount

    flops = _best_rate(lambda: repeated(lambda: square @ square, 2 * 8192**3))
    bandwidth = _best_rate(lambda: repeated(data.sum, data.nbytes))
    return Machine("cuda", torch.cuda.get_device_name(), flops, bandwidth)
