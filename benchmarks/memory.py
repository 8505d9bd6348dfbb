"""How much memory a call takes."""

import ctypes
import re
import resource
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch


def peak_memory(run: Callable[[], Any], device: str) -> tuple[Any, int]:
    """The result of `run`, and how far it raised the memory in use, in bytes."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), run()
        return result, torch.cuda.max_memory_allocated() - before
    with suppress(AttributeError):  # glibc keeps freed memory, which would hide new allocations
        ctypes.CDLL(None).malloc_trim(0)
    before = peak = _resident()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, _resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = run()
    finally:
        done.set()
        watcher.join()
    return result, max(peak, _resident()) - before


def _resident() -> int:
    status = Path("/proc/self/status")
    if not status.exists():  # macOS has only the high-water mark
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", status.read_text())[1])
