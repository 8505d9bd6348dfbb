"""The gated delta rule, where transformers would fall back on PyTorch for flash-linear-attention.

A model calls that fallback by a global name, so the name is bound to a wrapper. The wrapper takes
attnfuse's kernel only while an enabled model runs in this thread.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attnfuse.hf import eager
from attnfuse.hf.interrupts import with_cleanup
from attnfuse.ir.program import FLOAT_DTYPES
from attnfuse.runtime import lowerings
from attnfuse.runtime.linear_attention import chunk_gated_delta_rule

_KEYWORDS = ("g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel")


class _InAnEnabledModel(threading.local):
    is_enabled = False


_running = _InAnEnabledModel()
_wrappers: set[Callable[..., Any]] = set()


def with_our_kernel(call: Callable[[], Any]) -> Any:
    outer = _running.is_enabled

    def run() -> Any:
        _running.is_enabled = True
        return call()

    return with_cleanup(run, lambda: setattr(_running, "is_enabled", outer))


def wrap_fallbacks(block: nn.Module) -> bool:
    """Whether the block calls any."""
    return any([_wrap_those_of(type(module)) for module in block.modules()])  # noqa: C419


@eager.per_class
def _wrap_those_of(kind: Any) -> bool:
    forward = inspect.unwrap(kind.forward)
    if not inspect.isfunction(forward) or not eager.is_from_transformers(forward):
        return False
    space, names = forward.__globals__, forward.__code__.co_names
    found = [
        name for name in names if name.endswith("gated_delta_rule") and callable(space.get(name))
    ]
    for name in found:
        if space[name] not in _wrappers and _computes_the_same(_fallback_in(space[name])):
            space[name] = _wrapper(space[name])
            _wrappers.add(space[name])
    return any(space[name] in _wrappers for name in found)


def _fallback_in(rule: Any) -> Any:
    """If the package `kernels` is installed, it holds the function inside a module."""
    if isinstance(rule, nn.Module):
        held = inspect.getclosurevars(type(rule).forward).nonlocals.values()
        rule = next(filter(inspect.isfunction, held), None)
    return inspect.unwrap(rule) if eager.is_from_transformers(rule) else None


def _computes_the_same(stock: Callable[..., Any]) -> bool:
    """Its name only says where to look."""
    if not eager.is_from_transformers(stock) or lowerings.why_no_kernels(torch.device("cpu")):
        return False
    if not set(_KEYWORDS) <= inspect.signature(stock).parameters.keys():
        return False
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        q, k, v, state = torch.arange(128, dtype=torch.float32).sin().view(4, 1, 4, 2, 4)
        given: Any = -v[..., 0].abs(), k[..., 0].abs(), state.view(1, 2, 4, 4), True, True
        both = (f(q, k, v, **dict(zip(_KEYWORDS, given))) for f in (stock, chunk_gated_delta_rule))
        return all(a.shape == b.shape and torch.allclose(a, b, atol=1e-5) for a, b in zip(*both))


def _wrapper(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock, updated=())
    def rule(*args: Any, **kwargs: Any) -> Any:
        if not (_running.is_enabled and _is_usual(args, kwargs)):
            return stock(*args, **kwargs)
        known = {name: kwargs[name] for name in (*_KEYWORDS, "cu_seqlens") if name in kwargs}
        out, state = chunk_gated_delta_rule(*args, **known)
        return out.to(args[0].dtype), state

    return rule


def _is_usual(args: Any, kwargs: Any) -> bool:
    """On a GPU, flash-linear-attention or the fallback's large products may well be faster."""
    is_plain = len(args) == 3 and all(isinstance(x, Tensor) and x.is_cpu for x in args)
    is_plain = is_plain and all(type(x) is Tensor for x in args) and not torch.jit.is_tracing()
    return is_plain and args[0].dtype in FLOAT_DTYPES and "g" in kwargs and "beta" in kwargs
