"""`torch.ops.attnfuse.blocks`, whose derivatives of any order are programs of blocks too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat import autograd, transforms
from attnfuse.ir import blocks as text
from attnfuse.ir.blocks import Pullback
from attnfuse.runtime import library, lowerings
from attnfuse.runtime.block_function import layout_of, whole
from attnfuse.runtime.block_loop import loop_for

_ON_A_CPU, _SHARE_OF_A_GPU = 64 * 2**20, 16


def usual_size(device: torch.device) -> int:
    """The bytes of scores from which on blocks are worth their time."""
    if device.type != "cuda":
        return _ON_A_CPU
    return torch.cuda.get_device_properties(device).total_memory // _SHARE_OF_A_GPU


def _run(program: str, tensors: list[Tensor], ints: list[int], compiles: bool) -> list[Tensor]:
    return loop_for(program, compiles)(tensors, ints)


def _fake(program: str, tensors: list[Tensor], ints: list[int], compiles: bool) -> list[Tensor]:
    likes = (output.like(tensors, ints) for output in layout_of(text.loads(program)).outputs)
    return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in likes]


class _Blocks(torch.autograd.Function):
    """Backward computes each block again. The gradients of a loss, which is one number, are found
    in the same pass as the loss, and backward only scales them."""

    @staticmethod
    def forward(ctx: Any, call: tuple[str, list[int], bool], *tensors: Tensor) -> Any:
        ctx.call, outputs = call, layout_of(text.loads(call[0])).outputs
        learnt = {n for n, needed in enumerate(ctx.needs_input_grad[1:]) if needed}
        ctx.sources = [sorted(learnt.intersection(output.sources)) for output in outputs]
        shape, dtype = outputs[0].like(tensors, call[1])
        # In float16 the gradients need the loss's scale before they are rounded.
        is_loss = (
            len(outputs) == 1
            and not shape
            and ctx.sources[0]
            and not text.loads(call[0]).derivatives
        )
        ctx.is_loss = is_loss and all(x.dtype != torch.float16 for x in tensors)
        if ctx.is_loss:
            one = tensors[0].new_ones((), dtype=dtype)
            found = _derived(call, Pullback(ctx.sources[0], [0], True), [*tensors, one])
        else:
            found = _below_autograd(call[0], list(tensors), *call[1:])
        results = found[: len(outputs)]
        ctx.count = len(tensors)
        ctx.save_for_backward(*tensors, *found[len(outputs) :])
        ctx.set_materialize_grads(False)
        fixed = (
            x for x, sources in zip(results, ctx.sources) if not (sources and x.is_floating_point())
        )
        ctx.mark_non_differentiable(*fixed)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        saved = ctx.saved_tensors
        given = {n: x for n, x in enumerate(gradients) if x is not None and ctx.sources[n]}
        wanted = sorted({source for n in given for source in ctx.sources[n]})
        found: Sequence[Tensor] = []
        if given and ctx.is_loss and not torch.is_grad_enabled():
            # A mean over no labels has a slope of 1 / 0, which reaches nothing in eager.
            found = [
                (x * given[0].to(x.device)).masked_fill_(x == 0, 0) for x in saved[ctx.count :]
            ]
        elif given:
            seeds = [*saved[: ctx.count], *given.values()]
            found = _derived(ctx.call, Pullback(wanted, list(given)), seeds)
        by_input = dict(zip(wanted, found))
        return None, *(by_input.get(n) for n in range(ctx.count))


def _below_autograd(*args: Any) -> list[Tensor]:
    with autograd.below_autograd():
        return blocks(*args)


def _derived(call: Any, derivative: Pullback, tensors: list[Tensor]) -> list[Tensor]:
    return blocks(text.dumps(text.loads(call[0]).derived(derivative)), tensors, *call[1:])


def _whole(program: str, tensors: list[Tensor], ints: list[int], compiles: bool) -> list[Tensor]:
    """PyTorch's own operators have a rule for every transform."""
    lowerings.warn_once("under forward mode or torch.func, blocks of queries run as one block")
    return whole(text.loads(program), tensors, ints)


def _with_autograd(program: str, tensors: list[Tensor], ints: list[int], compiles: bool) -> Any:
    if autograd.in_forward_mode() and autograd.may_have_tangents(tensors):
        return _whole(program, tensors, ints, compiles)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return list(_Blocks.apply((program, ints, compiles), *tensors))
    return _below_autograd(program, tensors, ints, compiles)


blocks = library.define(
    "blocks(str program, Tensor[] tensors, SymInt[] ints, bool compiles) -> Tensor[]", _run, _fake
)
library.library.impl(blocks, _with_autograd, "Autograd")
transforms.add_rule(library.library, blocks, _whole)
library.library.impl(blocks, transforms.for_each_sample(blocks), transforms.BATCHED_GRADIENTS)
