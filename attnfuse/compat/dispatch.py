"""Operators, their schemas and the tensors that they are called on."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from attnfuse.compat.autograd import in_forward_mode

DispatchMode = TorchDispatchMode
OpOverload = torch._ops.OpOverload
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
storage_id: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
real_tensors = _disable_current_modes
untracked_view = torch.ops.aten._unsafe_view.default
softmax = torch.ops.aten._softmax.default
safe_softmax = torch.ops.aten._safe_softmax.default  # an empty row gives zeros
indexing_under_vmap = TransformGetItemToIndex
assert_on_device = torch._assert_async
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def writing_to(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Compiled code runs outside the `inference_mode` of the function that it came from."""
    return torch.inference_mode() if tensor.is_inference() else nullcontext()


def is_plain_fake(tensor: torch.Tensor) -> bool:
    """False for subclasses, sparse and nested tensors, and vmap's wrappers."""
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_nested


def without_storage(kind: Any, like: Tensor, device: torch.device) -> Any:
    """A tensor of a subclass, which only has a shape and a dtype."""
    return Tensor._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=device)


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def op_name(target: Any) -> str:
    """`add_` for aten.add_.Tensor, and `library::name` outside ATen."""
    return target._schema.name.removeprefix("aten::")


def arguments(target: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, Any, bool]]:
    """The name and value of each argument of an operator, and whether it is written."""
    for position, formal in enumerate(target._schema.arguments):
        default = formal.default_value if formal.has_default_value() else None
        actual = args[position] if position < len(args) else kwargs.get(formal.name, default)
        yield formal.name, actual, formal.alias_info is not None and formal.alias_info.is_write


def aten_operator(name: str, keywords: Iterable[str]) -> Any:
    """By a name such as "add.Tensor". It must have these arguments."""
    packet, overload = name.split(".")
    found = getattr(getattr(torch.ops.aten, packet), overload)
    if not isinstance(found, OpOverload):
        raise LookupError(name)
    if unknown := set(keywords) - {formal.name for formal in found._schema.arguments}:
        raise LookupError(f"{name} has no argument {unknown.pop()!r}")
    return found


def returns_one_tensor(target: Any) -> bool:
    return [str(result.type) for result in target._schema.returns] == ["Tensor"]


def returns_an_alias(target: Any) -> bool:
    is_marked = any(result.alias_info is not None for result in target._schema.returns)
    return is_marked or target is untracked_view


def takes_a_tensor(target: Any, position: int) -> bool:
    return str(target._schema.arguments[position].type) == "Tensor"


def mutates(target: Any) -> bool:
    """Whether an operator, or any overload of a packet, writes to an argument."""
    if isinstance(target, OpOverload):
        return bool(target._schema.is_mutable)
    return any(schema.is_mutable for schema in target._schemas.values())


def changes_view_in_place(target: Any) -> bool:
    """For a target in Dynamo's graph, such as `unsqueeze_`, `t_` or `detach_`."""
    name = getattr(target, "__name__", str(target)).partition(".")[0]
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else []
    return any(torch.Tag.inplace_view in getattr(packet, one).tags for one in overloads)


def follows_autocast(target: Any, device: str) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return device in AUTOCAST_DEVICES and has_kernel(target.name(), f"Autocast{device.upper()}")


def is_composite(target: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return target.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(
        target.name(), key
    )


@contextmanager
def fake_execution(fake_mode: Any) -> Iterator[None]:
    """Run operators on fake tensors as Dynamo did, leaving autocast's state as it was found."""
    with ExitStack() as stack:
        for device in AUTOCAST_DEVICES:
            enabled, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
            stack.callback(torch.set_autocast_enabled, device, enabled)
            stack.callback(torch.set_autocast_dtype, device, dtype)
        stack.enter_context(fake_mode)
        stack.enter_context(enable_python_dispatcher())
        if fake_mode.shape_env is not None:
            stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


_PLAIN = (Tensor, torch.nn.Parameter)


def are_plain(tensors: Iterable[Tensor]) -> bool:
    """Whether a kernel may read them directly. A subclass, vmap, forward mode and a tracer must
    see an operator."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_neg():
            return False
    return not (
        torch._C._functorch.peek_interpreter_stack() is not None
        or in_forward_mode()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )
