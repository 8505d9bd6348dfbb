"""Calling a built kernel: the hot path."""

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import torch

from attnfuse.ir.program import Program
from attnfuse.ir.transforms.checks import checks, index_error

Entry = Callable[[bytes, bytes], "Status"]

_OUT_OF_MEMORY = -1
_forked = False


class Status(ctypes.Structure):
    _fields_ = (("code", ctypes.c_int64), ("index", ctypes.c_int64))


def entry_point(library: ctypes.CDLL) -> Entry:
    run = library.run
    run.restype = Status  # bytes pass as pointers; to declare that would slow each call
    return run


def thread_count() -> int:
    # OpenMP's threads do not survive a fork, and a child that asks for them waits forever.
    return 1 if _forked or not _parallel() else torch.get_num_threads()


def addresses(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def caller(
    run: Entry, numbers: bytes, program: Program | None = None, ints: Sequence[int] = ()
) -> Callable[[int, list[int]], None]:
    """A function of the thread count and the tensors' addresses. It releases the GIL."""
    parallel = _parallel()

    def call(threads: int, pointers: list[int]) -> None:
        status = run(_layout(len(pointers))(parallel, threads, *pointers), numbers)
        if status.code:
            if status.code == _OUT_OF_MEMORY or program is None:
                raise MemoryError("attnfuse: there is no memory for a kernel's scratch space")
            raise index_error(checks(program)[status.code - 1].node, ints, status.index)

    return call


@cache
def _layout(tensors: int) -> Callable[..., bytes]:
    """Packs a Call of templates/launch.h."""
    return struct.Struct(f"Pq{tensors}P").pack


@cache
def _parallel() -> int:
    """The address of GOMP_parallel in PyTorch's OpenMP runtime; LLVM's and Intel's have it too."""
    library = next(Path(torch.__file__).with_name("lib").glob("libtorch_cpu.*"), None)
    function = getattr(ctypes.CDLL(str(library) if library else None), "GOMP_parallel", None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def _note_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)
