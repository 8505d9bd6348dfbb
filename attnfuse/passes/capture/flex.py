"""`flex_attention`, spelled in products and a softmax, which the general rules then read."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from attnfuse.compat import dispatch, dynamo, inductor
from attnfuse.compat.symints import guess_of

_NO_BLOCKS = 2**30  # the block size of a call with no BlockMask
_CLAMPS = ("clamp", "clip")
_TAKE_TENSORS = {"add", "sub", "mul", "div", "truediv", "neg", "pow", "where", *_CLAMPS}
_TAKE_TENSORS |= {"clamp_min", "clamp_max", "lt", "le", "gt", "ge"}


def is_call(node: fx.Node | None) -> bool:
    target: Any = node and node.target
    return dispatch.is_higher_order(target) and target.name() == "flex_attention"


def has_blocks(node: fx.Node | None) -> bool:
    """Whether it is a call with a BlockMask."""
    return node is not None and is_call(node) and _lists_blocks(node.args[4])


def is_beyond_inductor(node: fx.Node | None) -> bool:
    """On a CPU, Inductor has no backward and no stats. It fails on a float that has changed,
    and on a mask for another batch or other heads."""
    if node is None or not is_call(node) or not (out := dynamo.example(node)[0]).is_cpu:
        return False
    args: Any = fx.node.map_arg(node.args, dynamo.example)
    bodies = (n for n in node.all_input_nodes if n.op == "get_attr" and dynamo.example(n) is None)
    module: Any = node.graph.owning_module
    graphs = [module.get_submodule(str(n.target)).graph for n in bodies]
    sizes = zip(*([guess_of(n) for n in x.shape[:2]] for x in (args[4][2], out)))
    return (
        out.requires_grad
        or any(map(args[6].get, ("OUTPUT_LOGSUMEXP", "OUTPUT_MAX")))
        or any(_is_a_float(step) for graph in graphs for step in graph.nodes)
        or any(listed not in (1, size) for listed, size in sizes)
        or not inductor.has_flex_for_this_cpu()
    )


def spelled(
    dtype: torch.dtype,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: fx.GraphModule,
    block_mask: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
    score_inputs: tuple[Any, ...] = (),
    mask_inputs: tuple[Any, ...] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's log-sum-exp and maximum, as the operator gives them."""
    batch, heads, queries, keys = *query.shape[:3], key.shape[2]
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if key.shape[1] != heads:
        key, value = (
            x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2)
            for x in (key, value)
        )
    exact = torch.promote_types(dtype, torch.float32)
    point = [torch.arange(size, device=query.device) for size in (batch, heads, queries, keys)]
    with torch.autocast(query.device.type, enabled=False):
        scores = query.to(exact) @ key.to(exact).mT * scale
        with dispatch.indexing_under_vmap():
            scores = _at_each_point(score_mod, score_inputs, 0)(scores, *point)
            visible = _at_each_point(block_mask[-1], mask_inputs)(*point)
        if _lists_blocks(block_mask):
            height, width = block_mask[-3:-1]
            shape = (queries + height - 1) // height, (keys + width - 1) // width

            def listed(counts: Tensor, indices: Tensor) -> Tensor:
                table = _table(counts, indices, *shape)
                for dim, size in enumerate((batch, heads)):
                    if table.shape[dim] not in (1, size):
                        table = table.index_select(dim, point[dim] % table.shape[dim])
                return table[:, :, point[2][:, None] // height, point[3] // width]

            visible = visible & listed(*block_mask[2:4])
            if block_mask[4] is not None:  # `mask_mod` is not asked in a full block
                visible = visible | listed(*block_mask[4:6])
        scores = scores.to(exact).masked_fill(~visible, -math.inf)
        out = dispatch.safe_softmax(scores, -1).to(dtype) @ value
    unit = 1.0 if options.get("BACKEND") == "FLASH" else math.log(2)
    return out, scores.logsumexp(-1) / unit, scores.detach().amax(-1) / unit


def _lists_blocks(block_mask: Any) -> bool:
    return min(guess_of(dynamo.example(size)) for size in block_mask[-3:-1]) < _NO_BLOCKS


def _is_a_float(node: fx.Node) -> bool:
    return isinstance(dynamo.example(node), torch.SymFloat)


class _FloatsAsTensors(fx.Interpreter):
    """A Python float that has changed between calls arrives as a tensor, and is read by `item`.
    It stays a tensor here if it can, so that one kernel serves all its values."""

    def run_node(self, node: fx.Node) -> Any:
        if _is_a_float(node) and not _works_as_a_tensor(node):
            return float(dynamo.example(node))  # it adds a guard
        if _is_a_float(node) and _name(node) == "item":
            return self.env[node.all_input_nodes[0]]
        if not isinstance(dynamo.example(node), Tensor):
            return super().run_node(node)
        wide = {n: self.env[n] for n in node.all_input_nodes if _is_a_float(n)}
        self.env |= {n: x.float() for n, x in wide.items() if isinstance(x, Tensor)}
        result = self._clamped(node) if _name(node) in _CLAMPS else super().run_node(node)
        self.env |= wide
        return result

    def _clamped(self, node: fx.Node) -> Tensor:
        """One bound at a time, since `clamp` takes no mix of a tensor and a number."""
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        given = dict(zip(("input", "min", "max"), args)) | kwargs
        x: Any = given["input"]
        x = x if given.get("min") is None else x.clamp_min(given["min"])
        return x if given.get("max") is None else x.clamp_max(given["max"])


def _works_as_a_tensor(node: fx.Node) -> bool:
    return all(
        _name(user) in _TAKE_TENSORS
        and (isinstance(dynamo.example(user), Tensor) or _is_a_float(user))
        and "alpha" not in user.kwargs
        and (not _is_a_float(user) or _works_as_a_tensor(user))
        for user in node.users
    )


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _at_each_point(
    body: fx.GraphModule, captured: tuple[Any, ...], *leading: int
) -> Callable[..., Tensor]:
    def function(*point: Tensor) -> Tensor:
        return _FloatsAsTensors(body).run(*point, *captured)

    for dim in reversed(range(4)):
        function = torch.vmap(function, (*leading, *(0 if n == dim else None for n in range(4))))
    return function


def _table(counts: Tensor, indices: Tensor, rows: int, columns: int) -> Tensor:
    """[batch, heads, row blocks, key blocks]: whether a row's list names the block."""
    counts, indices = counts[:, :, :rows], indices[:, :, :rows].long()
    is_listed = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
    places = torch.where(is_listed, indices.clamp(0, columns), columns)
    table = torch.zeros((*counts.shape, columns + 1), dtype=torch.bool, device=counts.device)
    return table.scatter(-1, places, True)
