"""Logits that are computed only if something other than their loss reads them."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from attnfuse.compat import autograd, dispatch
from attnfuse.hf import deferred

_POSTPONED = {"float", "to", "view", "reshape", "flatten", "contiguous", "__getitem__", "tanh"}
_POSTPONED |= {"mul", "div", "__mul__", "__rmul__", "__truediv__"}
_METADATA = {"size", "dim", "numel", "shape", "ndim", "dtype", "device"}
_CONSTANTS = (int, float, slice, torch.dtype, type(...), type(None))

# A function of a tensor, with its other arguments.
Steps = tuple[tuple[Callable[..., Tensor], tuple[Any, ...], dict[str, Any]], ...]


class Projection(NamedTuple):
    """Copies, since an optimiser may change the weights before anyone reads the logits."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


def loss(projection: Projection, steps: Steps, args: Any, kwargs: Any) -> Tensor:
    logits = F.linear(*projection)
    for function, rest, named in steps:
        logits = function(logits, *rest, **named)
    return F.cross_entropy(logits, *args, **kwargs)


class Family:
    """An output layer's result, and the tensors that have been derived from it."""

    def __init__(
        self, projection: Projection, fused: Callable[..., Tensor], on_read: Callable[[], None]
    ) -> None:
        self.projection, self.fused, self.on_read = projection, fused, on_read
        self.members: list[weakref.ref[PendingLogits]] = []
        self.deferred: list[deferred.PendingStep] = []  # from the projection to each loss, in order
        self._lock = threading.Lock()

    def compute(self) -> None:
        """All of them at once, as they would stand if none had been postponed."""
        device = self.projection.hidden.device.type
        with self._lock, torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
            stack.enter_context(torch.autocast(device, enabled=False))
            if autograd.has_saving_hooks():  # a checkpoint's second run would not come here
                stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda x: x))
            while self.deferred:
                self.deferred[0].fill()
                del self.deferred[0]
            for member in [each for ref in self.members if (each := ref()) is not None]:
                member.compute()
            self.on_read()


class PendingLogits(Tensor):
    """It lives only inside a model's `forward`."""

    family: Family
    parent: "PendingLogits | None"
    steps: Steps
    sample: Tensor  # on the meta device
    value: Tensor | None
    place: deferred.PendingStep | None  # in the graph of a loss

    @staticmethod
    def __new__(cls: Any, family: Family, parent: Any, steps: Steps, sample: Tensor) -> Any:
        self = dispatch.without_storage(cls, sample, family.projection.hidden.device)
        self.family, self.parent, self.steps, self.sample = family, parent, steps, sample
        self.value = self.place = None
        family.members.append(weakref.ref(self))
        return self

    def compute(self) -> None:
        if self.place is not None:
            self.value = self.place.result
        elif self.value is None and self.parent is None:
            self.value = F.linear(*self.family.projection)
        elif self.value is None and self.parent is not None:
            function, rest, named = self.steps[-1]
            self.value = function(self.parent.value, *rest, **named)

    def placed(self) -> deferred.PendingStep:
        if self.place is None:
            if self.parent is None:
                inputs = [x for x in self.family.projection if x is not None]
                step = deferred.PendingStep(F.linear, inputs, self.sample)
            else:
                function, rest, named = self.steps[-1]
                source = self.parent.placed()
                step = deferred.PendingStep(
                    lambda x: function(x, *rest, **named), source, self.sample
                )
            self.family.deferred.append(step)
            self.place = step
        return self.place

    def cross_entropy(self, args: Any, kwargs: Any) -> Tensor:
        """Its gradient passes through the logits if they are read before the backward pass."""
        family, device = self.family, self.family.projection.hidden.device.type
        fused = family.fused(family.projection, self.steps, args, kwargs)
        cast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        args, kwargs = dispatch.tree_map_only(Tensor, Tensor.clone, (args, kwargs))

        def unfused(logits: Tensor) -> Tensor:
            with torch.autocast(device, *cast):
                return F.cross_entropy(logits, *args, **kwargs)

        step = deferred.PendingStep(unfused, self.placed(), fused, shortcut=fused)
        family.deferred.append(step)
        return step.result

    def read(self) -> Tensor:
        if self.value is None:
            self.family.compute()
        assert self.value is not None
        return self.value

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, rest, kwargs = args[0] if args else None, tuple(args[1:]), kwargs or {}
        name = getattr(getattr(function, "__self__", None), "__name__", None)
        name = name if function.__name__ == "__get__" else function.__name__
        others = dispatch.tree_leaves((rest, kwargs))
        if isinstance(first, cls) and first.value is None and torch.is_grad_enabled():
            if name in _METADATA:
                return (
                    first.family.projection.hidden.device
                    if name == "device"
                    else function(first.sample, *rest, **kwargs)
                )
            if name in _POSTPONED and all(isinstance(x, _CONSTANTS) for x in others):
                steps = (*first.steps, (function, rest, kwargs))
                return cls(first.family, first, steps, function(first.sample, *rest, **kwargs))
            if function is F.cross_entropy and not any(
                isinstance(x, cls) or (isinstance(x, Tensor) and x.requires_grad) for x in others
            ):
                return first.cross_entropy(rest, kwargs)
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = dispatch.tree_map_only(cls, cls.read, (args, kwargs or {}))
        return function(*args, **kwargs)


def pending(family: Family) -> PendingLogits:
    hidden, weight, _ = family.projection
    sample = torch.empty((*hidden.shape[:-1], len(weight)), dtype=weight.dtype, device="meta")
    return PendingLogits(family, None, (), sample)
