"""The backward of an attention op that returns its result and its stats."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat.dispatch import arguments
from attnfuse.runtime.library import define, library

_SEEDS = "Tensor out, Tensor stats, Tensor d_out, Tensor d_stats, int[] wanted"


def define_gradients(name: str, forward: Any, call: str, run: Callable[..., list[Tensor]]) -> Any:
    """Define the op `name(*call, *_SEEDS)`, and have autograd use it for `forward(*call)`. It gives
    the gradients of the call's `tensors` at the positions `wanted`."""
    at = [formal for formal, _, _ in arguments(forward, (), {})].index("tensors")

    def fake(*args: Any) -> list[Tensor]:
        return [args[at][n].new_empty(args[at][n].shape) for n in args[-1]]

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.wanted = [n for n, tensor in enumerate(inputs[at]) if tensor.requires_grad]
        ctx.singles = [n for n, x in enumerate(inputs) if isinstance(x, Tensor)]
        ctx.rest = [None if n == at or n in ctx.singles else x for n, x in enumerate(inputs)]
        ctx.save_for_backward(*(inputs[n] for n in ctx.singles), *inputs[at], *output)

    def backward(ctx: Any, d_out: Tensor, d_stats: Tensor) -> tuple[Any, ...]:
        """The top counts as a constant: see `ir/reductions.py`."""
        *saved, out, stats = ctx.saved_tensors
        tensors = saved[len(ctx.singles) :]
        inputs = dict(enumerate(ctx.rest)) | dict(zip(ctx.singles, saved)) | {at: tensors}
        found = dict(
            zip(ctx.wanted, op(*inputs.values(), out, stats, d_out, d_stats[1:], ctx.wanted))
        )
        # PyTorch takes an empty list of ints for one of tensors.
        results: list[Any] = [[] if isinstance(x, list) and not x else None for x in ctx.rest]
        results[at] = [found.get(n) for n in range(len(tensors))]
        return tuple(results)

    op = define(f"{name}({call}, {_SEEDS}) -> Tensor[]", run, fake)
    torch.library.register_autograd(forward, backward, setup_context=save, lib=library)
    torch.library.register_autograd(op, _refuse, lib=library)
    return op


def _refuse(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError("attnfuse: fused attention has no double backward")
