"""What autograd saves, and the modes that change what it does."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import mark_static as mark_static
from torch._functorch import eager_transforms
from torch.autograd import forward_ad


def saved_by(result: Tensor, reach: int) -> Iterator[Tensor]:
    """What the nearest `reach` steps of a result's backward have saved."""
    seen = {result.grad_fn}
    pending = deque(filter(None, seen))
    while pending and len(seen) <= reach:
        step: Any = pending.popleft()
        for name in dir(step):
            found = getattr(step, name) if name.startswith("_raw_saved_") else ()
            for saved in found if isinstance(found, tuple) else [found]:
                if isinstance(getattr(saved, "data", None), Tensor):
                    yield saved.data
        earlier = [node for node, _ in step.next_functions if node and node not in seen]
        seen.update(earlier)
        pending.extend(earlier)


def has_saving_hooks() -> bool:
    """Whether a checkpoint or an offloader is handed what autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def enters_forward_mode(node: fx.Node) -> bool:
    """By name, since each release of PyTorch keeps the function in another module."""
    return getattr(node.target, "__name__", None) == "_enter_dual_level"


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, of which Dynamo's examples show nothing."""
    return forward_ad._current_level >= 0


def may_have_tangents(tensors: Sequence[Tensor]) -> bool:
    """For an op's implementation, where `torch.func.jvp` has already taken its tangents off."""
    if eager_transforms.JVP_NESTING > 0:
        return torch._C._is_fwd_grad_enabled()
    return any(map(has_tangent, tensors))


def has_tangent(tensor: Tensor) -> bool:
    with nullcontext() if torch.compiler.is_compiling() else autograd_inside_an_op():
        return forward_ad.unpack_dual(tensor).tangent is not None


@contextmanager
def with_outer_tangents() -> Iterator[None]:
    """A Function's `jvp` runs with forward mode off, so a `jvp` around it would see zeros."""
    with forward_ad._set_fwd_grad_enabled(eager_transforms.JVP_NESTING > 1):
        yield


def version(tensor: Tensor) -> int | None:
    """Rises with each edit in place. None for an inference tensor, whose edits are not counted."""
    return None if tensor.is_inference() else tensor._version


def have_one_base(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd knows them as views of one tensor. It loses track of a view in inference
    mode, through `view(dtype)`, and in a pickle."""
    bases = [tensor if tensor._base is None else tensor._base for tensor in tensors]
    return all(base is bases[0] for base in bases)


@contextmanager
def autograd_inside_an_op() -> Iterator[None]:
    """An op's implementation runs below autograd; this switches it back on."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield


@contextmanager
def in_a_plain_state(device: torch.device) -> Iterator[None]:
    """For an op's implementation that differentiates or compiles, whatever its caller has set."""
    with autograd_inside_an_op(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


below_autograd = torch._C._AutoDispatchBelowAutograd
