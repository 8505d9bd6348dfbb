"""Some matches of Inductor's attention patterns give wrong results (torch 2.11 to 2.14).

Those with a mask hand it to SDPA, where a row that is hidden whole gives zeros, and not NaN or an
average. Some also read `mask != 0` as `mask == 1`, or an added boolean as a condition. Those
for training lose the queries' gradient when the keys share a large offset. Some drop a cast of the
result, or change its strides. And every stored pattern ignores its integers, so it takes a softmax
over the wrong axis.

https://github.com/pytorch/pytorch/issues/196468
https://github.com/pytorch/pytorch/issues/195320
"""

import inspect
from contextlib import AbstractContextManager
from types import CellType, FunctionType
from typing import Any

import torch
from torch import fx

from attnfuse.compat import patches

_PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default


def switched_off() -> AbstractContextManager[Any]:
    from torch._inductor.pattern_matcher import ReplacementPatternEntry

    return patches.replaced(ReplacementPatternEntry, "apply", _unless_wrong)


def _unless_wrong(replace: Any, entry: Any, match: Any, *args: Any) -> None:
    if not _is_attention(entry.extra_check) or _is_right(entry, match):
        replace(entry, match, *args)


def _is_attention(check: object) -> bool:
    """In torch 2.11 an entry has no name, but its check holds the function that it looks for."""
    held = inspect.getclosurevars(check).nonlocals if isinstance(check, FunctionType) else {}
    return getattr(held.get("search_fn"), "__name__", "").startswith("_sfdp_")


def _is_right(entry: Any, match: Any) -> bool:
    if any("mask" in name or name.startswith("tangents") for name in match.kwargs):
        return False
    written = match.output_node()
    # Some return the keys and values too, after the result.
    result = match.replacement_graph.graph.output_node().all_input_nodes[0].meta["val"]
    if result.dtype != written.meta["val"].dtype:
        return False
    # A product is contiguous, whereas SDPA's result is laid out like its queries.
    if _layout_may_show(written) and not result.is_contiguous():
        return False
    return _is_exact(entry.extra_check, match)


def _layout_may_show(result: fx.Node) -> bool:
    """Whether it reaches an output by way of no product or contiguous copy."""
    reached = {result}
    for node in result.graph.nodes:
        is_fixed = node.kwargs.get("memory_format") == torch.contiguous_format
        if not (is_fixed or node.target in _PRODUCTS or reached.isdisjoint(node.all_input_nodes)):
            reached.add(node)
    return result.graph.output_node() in reached


def _is_exact(check: FunctionType, match: Any) -> bool:
    """Inductor's own check. With no stored pattern, it traces one for these very operands."""
    cells = tuple(
        CellType(None) if name == "search_fn_pattern" else cell
        for name, cell in zip(check.__code__.co_freevars, check.__closure__ or ())
    )
    return bool(FunctionType(check.__code__, check.__globals__, closure=cells)(match))
