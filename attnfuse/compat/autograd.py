"""What autograd saves, and the modes that change what it does."""

import gc
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import mark_static as mark_static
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


def enters_forward_mode(node: fx.Node) -> bool:
    """By name, since each release of PyTorch keeps the function in another module."""
    return getattr(node.target, "__name__", None) == "_enter_dual_level"


Home = tuple[dict[str, Any], str]  # a module's parameters or buffers, and a name among them


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, of which Dynamo's examples show nothing."""
    return forward_ad._current_level >= 0


def version(tensor: Tensor) -> int | None:
    """Rises with each edit in place. None for an inference tensor, whose edits are not counted."""
    return None if tensor.is_inference() else tensor._version


def home_of(tensor: Tensor) -> Home | None:
    """Where a module keeps this parameter or buffer, and so will keep whatever replaces it.

    A tensor has no link to its module, so the garbage collector is asked who refers to it.
    """
    tables = [found for found in gc.get_referrers(tensor) if issubclass(type(found), dict)]
    for owner in gc.get_referrers(*tables) if tables else ():
        attributes = vars(owner) if issubclass(type(owner), nn.Module) else owner
        if type(attributes) is dict and "_modules" in attributes:
            for table in (attributes.get("_parameters", {}), attributes.get("_buffers", {})):
                for name, held in table.items():
                    if held is tensor:
                        return table, name
    return None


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
