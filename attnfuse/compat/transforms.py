"""`torch.func` as Dynamo records it: calls that open and close each transform, and wrappers."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI
from torch.utils import _pytree as pytree

_functorch: Any = torch._C._functorch
# By name, since each release of PyTorch keeps these functions in other modules.
_NESTING = re.compile(r"_(\w+)_(in|de)crement_nesting")
_WRAPPING = re.compile(r"_batch_dim|_for_grad|_dual$|_tensor_requires_grad|_autograd_grad")

is_wrapped = _functorch.is_functorch_wrapped_tensor


def open_transforms(graph: fx.Graph) -> dict[fx.Node, list[str]]:
    """For each node inside any: "vmap", "grad" or "jvp", outermost first."""
    found: dict[fx.Node, list[str]] = {}
    stack: list[str] = []
    for node in graph.nodes:
        if match := _NESTING.fullmatch(getattr(node.target, "__name__", "")):
            stack = [*stack, match[1]] if match[2] == "in" else stack[:-1]
        elif stack:
            found[node] = stack
    return found


def wraps(node: fx.Node) -> bool:
    """Whether it is a transform's own step, such as putting on a wrapper or taking one off."""
    return bool(_WRAPPING.search(getattr(node.target, "__name__", "")))


def unwrapped(tensor: Tensor) -> Tensor:
    return torch.func.debug_unwrap(tensor)


def is_active() -> bool:
    return _functorch.peek_interpreter_stack() is not None


def add_rule(library: torch.library.Library, op: Any, rule: Callable[..., Any]) -> None:
    """`rule` runs in the place of an op that writes nothing, under `vmap`, `grad` and `jvp`."""

    def run(*args: Any) -> Any:
        interpreter: Any = retrieve_current_functorch_interpreter()
        if interpreter.key() != _functorch.TransformType.Functionalize:
            return rule(*args)
        # As inside `scan`. Such an op has nothing to functionalise.
        functional = FunctorchFunctionalizeAPI(interpreter)
        plain = functional.unwrap_tensors(args)
        with functional.redispatch_to_next():
            result = op(*plain)
        return functional.wrap_tensors(result)

    library.impl(op, run, "FuncTorchDynamicLayerFrontMode")


# The dispatcher's key of the older `vmap`, which `is_grads_batched=True` still uses.
BATCHED_GRADIENTS = "Batched"


def for_each_sample(op: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """PyTorch's own loop at that key refuses an op that takes or returns a list of tensors."""

    def run(*args: Any) -> list[Tensor]:
        torch._C._vmapmode_increment_nesting()
        level = torch._C._vmapmode_decrement_nesting()
        leaves, layout = pytree.tree_flatten(args)
        batched = {
            n: torch._remove_batch_dim(x, level, 1, 0)
            for n, x in enumerate(leaves)
            if isinstance(x, Tensor) and torch._C._functorch.is_legacy_batchedtensor(x)
        }
        samples = (
            dict(enumerate(leaves)) | dict(zip(batched, xs)) for xs in zip(*batched.values())
        )
        results = [op(*pytree.tree_unflatten(sample.values(), layout)) for sample in samples]
        return [torch._add_batch_dim(torch.stack(each), 0, level) for each in zip(*results)]

    return run
