"""Writing new tokens to their slots in a cache, wherever those lie."""

from collections.abc import Callable, Sequence

from attnfuse.ir.build import axis, load, param
from attnfuse.ir.expr import TRUE, Expr, Operand
from attnfuse.ir.program import Store, flat_index
from attnfuse.programs import formats

TOKEN = axis("t", param(0))  # the first int of every call


def store(
    source: Operand,  # [tokens, heads, d]
    shape: Sequence[int],  # the heads, then d, which the cache may split in several dimensions
    address: Callable[..., Expr],  # (the head, *the features) -> the cache's element for TOKEN
    scale: Callable[[Expr], Expr] | None = None,  # of the head, for a quantised cache
    when: Expr = TRUE,
) -> Store:
    head, *features = (axis(f"{source.name}_{n}", size) for n, size in enumerate(shape))
    target, value = address(head, *features), load(source, TOKEN, head, flat_index(features))
    if scale is not None:
        value = formats.encoded(value / scale(head), target.value.dtype)
    return Store((TOKEN, head, *features), target, value, when)
