"""Whether attention by name goes to attnfuse's kernel or to PyTorch's."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir.program import FLOAT_DTYPES, Site
from attnfuse.ir.work import kind_of_work
from attnfuse.kernels.geometry import bind
from attnfuse.kernels.lowering import Unavailable
from attnfuse.runtime import choices, launch, lowerings

_block_preference: ContextVar[str | None] = ContextVar("block_preference", default=None)
_unbuildable: dict[tuple[str, torch.device, str | None], str | None] = {}


@contextmanager
def left_to_the_pass(prefer: str) -> Iterator[None]:
    """While `enable` traces a block, attention is spelled out, so that its mask is fused too."""
    token = _block_preference.set(prefer)
    try:
        yield
    finally:
        _block_preference.reset(token)


@torch.compiler.assume_constant_result
def pass_will_fuse() -> bool:
    return _block_preference.get() is not None


def prefers_sdpa(
    query: Tensor, key: Tensor, value: Tensor, masks_rows: bool, prefer: str | None
) -> bool:
    work = kind_of_work(
        trains=query.requires_grad or key.requires_grad or value.requires_grad,
        queries=query.shape[2],
        keys=key.shape[2],
        value_size=operator.index(value.shape[3]),
        masks_rows=masks_rows,
    )
    return _is_pytorchs(query.device, query.dtype, work, prefer)


def masks_go_to_sdpa(
    device: torch.device, dtype: torch.dtype, queries: int, prefer: str | None = None
) -> bool:
    """A guess, made before any layer runs. A wrong one costs only time."""
    trains = torch.is_grad_enabled()
    work = kind_of_work(trains=trains, queries=queries, keys=0, value_size=0, masks_rows=True)
    return dtype in FLOAT_DTYPES and _is_pytorchs(device, dtype, work, prefer)


@torch.compiler.assume_constant_result
def _is_pytorchs(device: torch.device, dtype: torch.dtype, work: Any, prefer: str | None) -> bool:
    prefer = choices.preference(prefer or _block_preference.get())
    return not choices.choose(prefer, device, dtype, work).is_ours


@torch.compiler.assume_constant_result
def why_no_kernels(device: torch.device) -> str | None:
    """As far as the device alone tells, which is all that a tracer can ask."""
    return lowerings.why_no_kernels(device)


def why_no_kernel(program: str, tensors: Sequence[Tensor], ints: Sequence[int]) -> str | None:
    """With no compiler, a program may still have a kernel in the cache, so each is tried once."""
    key = program, tensors[0].device, lowerings.forced()
    if key not in _unbuildable:
        site = launch.parse(program, Site)
        try:
            launch.require_kernel(site, bind(site, tensors, ints))
            _unbuildable[key] = None
        except Unavailable as error:
            _unbuildable[key] = str(error)
    return _unbuildable[key]
