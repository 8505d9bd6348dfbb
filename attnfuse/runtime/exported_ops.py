"""The ops that stand in for guards in an exported program, which has none."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from attnfuse.compat import transforms
from attnfuse.compat.autograd import in_forward_mode
from attnfuse.compat.dispatch import storage_id
from attnfuse.compat.faults.shared_inputs import lie_apart
from attnfuse.runtime import library, ops


def _apart(tensors: list[Tensor], groups: list[int], names: str) -> Tensor:
    """Only tensors of one group may overlap. Group 0 is of those that are not written."""
    sharing: dict[int, list[int]] = {}
    for n, tensor in enumerate(tensors):
        if tensor.numel():
            sharing.setdefault(storage_id(tensor), []).append(n)
    for a, b in (pair for each in sharing.values() for pair in itertools.combinations(each, 2)):
        if groups[a] != groups[b] and not lie_apart([tensors[a], tensors[b]]):
            raise ValueError(
                f"attnfuse: {names.split()[a]} and {names.split()[b]} overlap in memory and one is "
                "written, but the examples lay apart: export the model with such inputs"
            )
    return _passed(tensors)


def _passed(tensors: list[Tensor], *unused: Any) -> Tensor:
    return tensors[0].new_ones((), dtype=torch.bool)


require_apart = library.define(
    "require_apart(Tensor[] tensors, int[] groups, str names) -> Tensor", _apart, _passed
)


def _like_a_product(result: Tensor, values: Tensor) -> Tensor:
    device = result.device.type
    is_cast = torch.is_autocast_enabled(device)
    return _narrowed(result, torch.get_autocast_dtype(device) if is_cast else values.dtype)


def _like_a_sum(result: Tensor, operands: list[Tensor]) -> Tensor:
    """Of elementwise products, which autocast leaves alone. On a GPU it widens their sum."""
    if result.is_cuda and torch.is_autocast_enabled("cuda"):
        return _narrowed(result, torch.float32)
    return _narrowed(result, functools.reduce(torch.promote_types, (x.dtype for x in operands)))


def _narrowed(result: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize > result.dtype.itemsize:
        raise ValueError(
            f"attnfuse: it was exported in {result.dtype}: export it again for {dtype}"
        )
    return result if dtype == result.dtype else result.to(dtype)


like_a_product = library.define_composite(
    "like_a_product(Tensor(a) result, Tensor values) -> Tensor(a)", _like_a_product
)
like_a_sum = library.define_composite(
    "like_a_sum(Tensor(a) result, Tensor[] operands) -> Tensor(a)", _like_a_sum
)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(result: Tensor, *sources: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*(x.new_empty(()).expand_as(x) for x in inputs[1:]))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, *_refused(gradient, ctx.saved_tensors)


def _refuse(gradient: Tensor, sources: list[Tensor]) -> list[Tensor]:
    raise RuntimeError(
        "attnfuse: this program was exported under no_grad, so it has no gradients: "
        "export it with gradients enabled"
    )


# An op, so that compiling a backward pass raises nothing until it is run.
_refused = library.define(
    "refuse_gradient(Tensor gradient, Tensor[] sources) -> Tensor[]",
    _refuse,
    lambda gradient, sources: [x.new_empty(x.shape) for x in sources],
)


def _no_gradient(result: Tensor, sources: list[Tensor]) -> Tensor:
    if in_forward_mode() and unpack_dual(result).tangent is not None:
        raise NotImplementedError(
            "attnfuse: this program was exported under no_grad, so it has no forward-mode AD"
        )
    learnt = [x for x in sources if x.requires_grad] if torch.is_grad_enabled() else []
    return _NoGradient.apply(result.detach(), *learnt) if learnt else result


no_gradient = library.define_composite(
    "no_gradient(Tensor(a) result, Tensor[] sources) -> Tensor(a)", _no_gradient
)


def _snapshot_for_backward(source: Tensor) -> Tensor:
    if in_forward_mode() or transforms.is_active():
        return source.clone()
    return ops.snapshot(source) if torch.is_grad_enabled() else source


snapshot_for_backward = library.define_composite(
    "snapshot_for_backward(Tensor(a) source) -> Tensor(a)", _snapshot_for_backward
)
