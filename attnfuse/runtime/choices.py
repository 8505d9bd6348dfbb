"""Whose kernel runs the attention that both attnfuse and PyTorch's SDPA can express.

`choices.json` holds, by kind of device and of work, our time over PyTorch's at the worst of the
shapes of `timing.py`. PyTorch's kernel is taken wherever ours has not been measured to win.
"""

import functools
import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import torch

from attnfuse.ir.work import Work
from attnfuse.kernels import cache
from attnfuse.kernels.architectures import nvidia_architecture
from attnfuse.kernels.cpu import isa
from attnfuse.runtime import library, lowerings, timing

PREFERENCES = ("measured", "timed", "attnfuse", "pytorch")
TABLE = Path(__file__).with_name("choices.json")


class KernelChoice(NamedTuple):
    is_ours: bool
    why: str


def preference(given: object = None) -> str:
    """The option `prefer`, or else ATTNFUSE_PREFER."""
    found = os.environ.get("ATTNFUSE_PREFER") or "measured" if given is None else given
    if found not in PREFERENCES:
        raise ValueError(f"attnfuse: 'prefer' must be one of {PREFERENCES}, not {found!r}")
    return str(found)


def choose(prefer: str, device: torch.device, dtype: torch.dtype, work: Work) -> KernelChoice:
    """Every caller asks here, with the `work` that `kind_of_work` names."""
    if prefer == "pytorch":
        return KernelChoice(False, "prefer='pytorch' asks for it")
    if not lowerings.serves(device):
        return KernelChoice(False, f"there are no kernels for {device.type} tensors")
    if work == "flex" and device.type == "cpu":
        return KernelChoice(True, "on a CPU, Inductor's FlexAttention is slower, and cannot train")
    if prefer == "attnfuse":
        return KernelChoice(True, "prefer='attnfuse' asks for it")
    if lowerings.forced():
        return KernelChoice(True, "ATTNFUSE_KERNEL asks for it")
    is_timed = prefer == "timed" and work != "flex"  # the timing is beside SDPA
    return _by_figures(is_timed, device, dtype, work)


def row_and_column(device: torch.device, dtype: torch.dtype, work: Work) -> tuple[str, str]:
    return _kind(device, dtype), f"{work} float32" if dtype == torch.float32 else work


@functools.cache
def _by_figures(
    is_timed: bool, device: torch.device, dtype: torch.dtype, work: Work
) -> KernelChoice:
    kind, column = row_and_column(device, dtype, work)
    table = json.loads(TABLE.read_text())
    if kind == "avx512" and column not in table.get(kind, {}):  # the same code on narrower vectors
        kind = "avx2"
    ratio = _timed(device, dtype, work) if is_timed else table.get(kind, {}).get(column)
    if ratio is None and work.startswith("wide "):
        return _by_figures(is_timed, device, dtype, work.removeprefix("wide "))
    if ratio is None:
        return KernelChoice(False, f"ours has not been measured for {column} on {kind}")
    where = "here" if is_timed else f"on {kind}"
    why = f"for plain attention ({column}) {where}, ours took {ratio:.2f} of PyTorch's time"
    return KernelChoice(ratio < 1, why)


def _timed(device: torch.device, dtype: torch.dtype, work: Work) -> float:
    model = torch.cuda.get_device_name(device) if device.type == "cuda" else isa.chosen().name
    facts = model, _kind(device, dtype), dtype, work, torch.get_num_threads(), torch.__version__
    name = f"ratio-{hashlib.sha256(repr((facts, library.source_hash())).encode()).hexdigest()[:32]}"
    try:
        return float(known.read_text() if (known := cache.lookup(name)) else "")
    except ValueError:  # missing or damaged
        ratio = timing.worst_ratio(device, dtype, work)
        cache.store(name, repr(ratio).encode())
        return ratio


def _kind(device: torch.device, dtype: torch.dtype) -> str:
    if device.type == "cpu":  # PyTorch uses AMX for half precision alone
        return "amx" if dtype != torch.float32 and isa.has_amx() else isa.chosen().name
    if device.type != "cuda":
        return device.type
    if torch.version.hip:
        return "gfx942"
    return nvidia_architecture(torch.cuda.get_device_capability(device))
