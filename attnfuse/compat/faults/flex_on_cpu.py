"""`flex_attention` refuses CPU tensors that need a gradient or their largest scores, before any
backend is asked (2.11 to 2.16). Inductor lacks those there, but attnfuse has them. So its checks
are passed by while Dynamo traces for attnfuse or `attnfuse.export` runs, and at no other time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch._dynamo.symbolic_convert import tls
from torch.nn.attention import flex_attention as upstream

_validate = upstream._validate_device
_options: Any = upstream._apply_kernel_options
_is_exporting = ContextVar("is_exporting", default=False)


@contextmanager
def exporting() -> Iterator[None]:
    token = _is_exporting.set(True)
    try:
        yield
    finally:
        _is_exporting.reset(token)


@torch.compiler.assume_constant_result
def _is_for_attnfuse(is_traced: bool) -> bool:
    if _is_exporting.get() or not is_traced:
        return _is_exporting.get()
    backend: Any = tls.current_tx.output.compiler_fn
    while backend is not None:
        if "attnfuse" in getattr(backend, "compiler_name", ""):
            return True
        backend = getattr(backend, "_torchdynamo_orig_backend", None)
    return False


def _validate_device(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    if not (query.is_cpu and _is_for_attnfuse(torch.compiler.is_dynamo_compiling())):
        _validate(query, key, value)


def _apply_kernel_options(query: torch.Tensor, *args: Any) -> Any:
    """The last argument is the request for the log-sum-exp and the largest scores."""
    *others, request = args
    if not (query.is_cpu and getattr(request, "max_scores", False)):
        return _options(query, *args)
    if not _is_for_attnfuse(torch.compiler.is_dynamo_compiling()):
        return _options(query, *args)
    options = _options(query, *others, upstream.AuxRequest(lse=request.lse))
    options["OUTPUT_MAX"] = True
    return options


def allow_training() -> None:
    upstream._validate_device = _validate_device
    upstream._apply_kernel_options = _apply_kernel_options  # type: ignore[assignment]
