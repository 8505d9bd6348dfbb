"""Batch-invariant mode: a request's bits do not depend on its neighbours or on the threads."""

import os

import torch
from torch import Tensor

_PRODUCTS_AT_ONCE = 2**22
_chosen: bool | None = None


class set_batch_invariant:
    """Switch the mode for the whole process: for good, or as a context manager for a block.

    None goes back to the environment variable VLLM_BATCH_INVARIANT. The ops read the mode when
    they run, so compiled code follows it without compiling again. A call that was compiled to
    PyTorch's kernel is compiled once more, but does not notice the variable being set afterwards.
    """

    def __init__(self, enabled: bool | None = True) -> None:
        global _chosen
        self._before, _chosen = _chosen, enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        set_batch_invariant(self._before)


def is_batch_invariant() -> bool:
    if _chosen is not None:
        return _chosen
    return os.environ.get("VLLM_BATCH_INVARIANT", "0").lower() not in ("", "0", "false")


def project_heads(x: Tensor, weight: Tensor) -> Tensor:
    """[tokens, heads, n] times [heads, n, m], head by head."""
    if not is_batch_invariant():
        return torch.bmm(x.transpose(0, 1).to(weight.dtype), weight).transpose(0, 1).to(x.dtype)
    # A library's matrix product picks its order of summation by shape and thread count.
    parts = x.split(max(1, _PRODUCTS_AT_ONCE // weight.numel()))
    return torch.cat([_sum_in_pairs(part.float()[..., None] * weight) for part in parts]).to(x)


def _sum_in_pairs(terms: Tensor) -> Tensor:
    count = terms.shape[2]
    while count > 1:
        half = count // 2
        terms[:, :, :half] += terms[:, :, count - half : count]
        count -= half
    return terms[:, :, 0]
