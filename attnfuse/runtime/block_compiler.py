"""Compiling one block's step with Inductor."""

import hashlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from attnfuse.compat import inductor, onednn
from attnfuse.compat.faults import attention_patterns
from attnfuse.runtime import library, linear

aten = torch.ops.aten
_AT_ONCE = 2**19  # elements of a product that is added to a total
_TURNS = ("aten.t.default", "aten.transpose.int", "aten.permute.default")


def compiled(step: Callable[..., None], text: str) -> Callable[..., None]:
    """Dynamo only guards the shapes. It keeps its graphs with a function's code, so each program
    gets code of its own."""
    whole = torch.compiler.allow_in_graph(step)

    def run(*args: Any) -> None:
        whole(*args)

    name = f"block_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    own = types.FunctionType(run.__code__.replace(co_name=name), globals(), closure=run.__closure__)
    return torch.compile(own, backend=_backend)


def _backend(module: fx.GraphModule, examples: Sequence[Any]) -> Any:
    flat = inductor.in_aten_operators(module)
    for node in flat.graph.find_nodes(op="call_function", target=aten.add_.Tensor):
        _add_in_the_product(node)
    for node in flat.graph.find_nodes(op="call_function", target=aten.mm.default):
        if node.meta["val"].is_cpu:
            node.target = product
    flat.graph.eliminate_dead_code()
    flat.recompile()
    with attention_patterns.switched_off():
        return inductor.compile_graph(flat, examples, {})


def _add_in_the_product(node: fx.Node) -> None:
    """`total += a @ b` would make a second tensor as large as a whole weight, for each block."""
    total: Any = node.args[0]
    source: Any = node.args[1]
    is_turned = False
    while str(getattr(source, "target", None)) in _TURNS and len(source.users) == 1:
        is_turned ^= source.meta["val"].stride() != source.args[0].meta["val"].stride()
        source = source.args[0]
    is_product = getattr(source, "target", None) is aten.mm.default
    is_plain = is_product and total.op == "placeholder" and not (node.users or node.kwargs)
    if is_plain and len(source.users) == 1 and total.meta["val"].dtype == source.meta["val"].dtype:
        node.target, node.args = _add_product, (total, *source.args, is_turned)


def _added(total: Tensor, left: Tensor, right: Tensor, is_turned: bool) -> None:
    left, right = (right.T, left.T) if is_turned else (left, right)
    if not _is_for_onednn(left, right):
        total.addmm_(left, right)
        return
    right, height = right.T.contiguous(), max(_AT_ONCE // total.shape[1], 64)
    for part, rows in zip(total.split(height), left.split(height)):
        part.add_(onednn.onednn_linear(rows.contiguous(), right, None))


def _product(left: Tensor, right: Tensor) -> Tensor:
    if _is_for_onednn(left, right):
        return onednn.onednn_linear(left.contiguous(), right.T, None)
    return torch.mm(left, right).contiguous()


def _is_for_onednn(left: Tensor, right: Tensor) -> bool:
    """By the table of the linear layers. A narrow product is bound by memory, and gains nothing."""
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    is_wide = min(*left.shape, right.shape[1]) >= 32
    is_usual = left.is_cpu and left.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)
    return is_usual and is_dense and is_wide and len(left) * right.numel() >= linear.onednn_from()


_add_product = library.define(
    "add_product(Tensor(a!) total, Tensor left, Tensor right, bool is_turned) -> ()",
    _added,
    lambda *args: None,
)
product = library.define(
    "product(Tensor left, Tensor right) -> Tensor",
    _product,
    lambda left, right: left.new_empty((left.shape[0], right.shape[1])),
)
