"""Training a model on its own loss without building its logits."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from attnfuse import options
from attnfuse.compat import autograd, dispatch, hf_recording, hf_transforms, modules
from attnfuse.hf import eager, linears, logits
from attnfuse.hf.compiler import Compiler
from attnfuse.hf.interrupts import with_cleanup
from attnfuse.hf.logits import PendingLogits
from attnfuse.runtime import blocks


def with_a_fused_loss(
    compiler: Compiler, model: Any, head: Any, kwargs: Any, call: Callable[[], Any]
) -> Any:
    """Once the logits have been read, later calls build them at once, which is then quicker."""
    is_wanted = model.training and torch.is_grad_enabled() and kwargs.get("labels") is not None
    if not (is_wanted and not compiler.logits_are_read and _is_stock(model, head)):
        return call()
    if autograd.has_saving_hooks():  # a checkpoint's second run must take the route of its first
        return call()
    forward = _PendingForward(compiler, head)

    def run() -> Any:
        vars(head)["forward"] = forward
        return call()

    def restore() -> None:
        if vars(head).get("forward") is forward:
            del head.forward

    return _finished(with_cleanup(run, restore))


def _is_stock(model: Any, head: Any) -> bool:
    """Other code might hand the logits to something that reads their memory."""
    if type(head) is not nn.Linear or "forward" in vars(head) or not linears.served_among([head]):
        return False
    is_watched = hf_recording.has_other_hooks(head) or modules.has_global_hooks()
    is_known = eager.has_stock_forward(model) and eager.is_from_transformers(model.loss_function)
    return is_known and not (is_watched or hf_transforms.active() or torch.compiler.is_compiling())


class _PendingForward:
    def __init__(self, compiler: Compiler, head: nn.Linear) -> None:
        self.compiler, self.head, self.thread = compiler, head, threading.get_ident()

    def __call__(self, hidden: Tensor) -> Tensor:
        head, backend, device = self.head, self.compiler.backend, hidden.device.type
        given = [x for x in (hidden, head.weight, head.bias) if x is not None]
        tokens, stated = hidden.shape[:-1].numel(), options.parse(None, backend.options).blocks_from
        large = blocks.usual_size(hidden.device) if stated is None else stated
        # With few tokens, the copy of the weight would be larger than the logits.
        is_large = tokens >= head.in_features and 4 * tokens * head.out_features >= large
        is_ours = threading.get_ident() == self.thread and torch.is_grad_enabled()
        is_cast = torch.is_autocast_enabled(device) and hidden.dtype != torch.float64
        is_alike = is_cast or hidden.dtype == head.weight.dtype
        if not (is_large and is_ours and is_alike and dispatch.are_plain(given)):
            return nn.Linear.forward(head, hidden)
        dtype = torch.get_autocast_dtype(device) if is_cast else hidden.dtype
        hidden, weight, *bias = (x.to(dtype, copy=True) for x in given)
        fused = torch.compile(logits.loss, backend=backend.compiler_name, options=backend.options)
        on_read = functools.partial(setattr, self.compiler, "logits_are_read", True)
        projection = logits.Projection(hidden, weight, bias[0] if bias else None)
        return logits.pending(logits.Family(projection, fused, on_read))


def _finished(result: Any) -> Any:
    """Pending logits leave the model only inside an output that computes them when it is read."""
    if not isinstance(result, ModelOutput):
        return dispatch.tree_map_only(PendingLogits, PendingLogits.read, result)
    if any(isinstance(value, PendingLogits) for value in result.values()):
        object.__setattr__(result, "__class__", _unread(type(result)))  # type: ignore[arg-type]
    return result


@functools.cache
def _unread(kind: type) -> type:
    """Asked for anything but its loss, such an output computes its logits and becomes a `kind`."""

    def read(output: Any) -> None:
        object.__setattr__(output, "__class__", kind)
        for name, value in list(output.items()):
            if isinstance(value, PendingLogits):
                output[name] = value.read()

    def __getattribute__(output: Any, name: str) -> Any:
        if name == "__class__":
            return kind
        value = object.__getattribute__(output, name)
        is_plain = name in kind.__dataclass_fields__ and not isinstance(value, PendingLogits)  # type: ignore[attr-defined]
        if not (is_plain or name == "keys"):
            read(output)
        return object.__getattribute__(output, name)

    def __getitem__(output: Any, key: Any) -> Any:
        if isinstance(key, str | int) and key in ("loss", 0) and next(iter(output)) == "loss":
            return OrderedDict.__getitem__(output, "loss")
        read(output)
        return output[key]

    def __contains__(output: Any, key: Any) -> bool:
        # `kind` may accept older names, through attributes whose use would count as a read.
        keys: Any = OrderedDict.__new__(kind)
        for name in output:
            OrderedDict.__setitem__(keys, name, None)
        return key in keys

    def __repr__(output: Any) -> str:
        read(output)
        return repr(output)

    methods = __getattribute__, __getitem__, __contains__, __repr__
    members = {each.__name__: each for each in methods}
    return type(kind.__name__, (kind,), members | {"__slots__": ()})
