"""A site as a call of PyTorch's own fused kernel, where that is exact and builds nothing.

    (q @ repeat_kv(k).mT * scale).masked_fill(j > i, -inf).softmax(-1) @ repeat_kv(v)
        ->  scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)

A mask that is a tensor qualifies only in the user's own SDPA call: where it hides a whole row, SDPA
gives zeros, and a softmax gives NaN or an average.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from attnfuse.compat import dispatch, dynamo
from attnfuse.ir.expr import ONE, TRUE, ZERO, Expr
from attnfuse.ir.primitives import ROUNDING_TO, ROUNDINGS, Op
from attnfuse.ir.program import Site
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.ir.traversal import find
from attnfuse.passes.capture.record import derive, derive_whole
from attnfuse.passes.capture.trace import SOFTMAXES, Value
from attnfuse.passes.indexing.indices import Index
from attnfuse.passes.indexing.sizes import Size
from attnfuse.passes.recognise.operands import Operands
from attnfuse.passes.recognise.rows import bare
from attnfuse.passes.rewrite import sdpa_numerics

_SDPA = torch.ops.aten.scaled_dot_product_attention.default


def is_already_fused(site: Site, operands: Operands, node: fx.Node) -> bool:
    """Whether the node is an SDPA call on which our kernel would spare no mask and no cache."""
    if getattr(node.target, "__name__", None) != "scaled_dot_product_attention":
        return False
    given = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
    mask = operands.trace.results[given] if isinstance(given, fx.Node) else None
    if isinstance(mask, Value) and len(mask.sizes) > 1:
        is_read = any(value.storage is mask.storage for value in operands.values.values())
        sizes = operands.space.sizes
        if not (is_read or sizes.shape(mask)[-2] == 1 or sizes.of(mask.strides[-2]) == 0):
            return False
    sides = map(bare, (site.products[0].args[2], site.value))  # autocast may round them
    if not all(x.op == Op.LOAD and _digits(x, operands) is not None for x in sides):
        return False
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), dynamo.example)  # type: ignore[misc]
    return _runs_fused(operands, lambda: node.target(*args, **kwargs))  # type: ignore[operator]


def as_sdpa(site: Site, operands: Operands, axes: Sequence[Expr], is_sdpa: bool) -> Value | None:
    """The result, with one dimension for each of `axes`. None if SDPA cannot express the site.
    `is_sdpa` says that the user's own code runs that kernel, and so has its numerics."""
    space, seen, product = operands.space, visibility(site), site.products[0]
    scale, rate = _constant_factor(seen.unmasked_score, product), _dropout_rate(site.weight)
    is_usual = site.sink is None and site.keeps_nan is TRUE and rate is not None
    is_range = seen.summary is None and seen.first is ZERO
    if not (is_usual and is_range and 0 < scale < math.inf) or site.feature not in axes:
        return None
    positions, groups = list(site.rows), []
    if (
        seen.stop is not site.key.size
    ):  # each row sees its own key, so a fill of the minimum is -inf
        positions = [row for row in site.rows if space.linear(seen.stop) == space.along(row) + 1]
        groups = [row for row in site.rows if row not in positions]
        if not positions or not _is_filled_with_the_minimum(site, seen.ceiling):
            return None
    feature, query, key = product.args
    batch, heads = site.batch[:-1], site.batch[-1:]
    rows = batch, [*heads, *groups], positions
    q, k, v = (
        _arranged(query, [*rows, [feature]], site.dtype, operands),
        _arranged(key, [batch, heads, [site.key], [feature]], site.dtype, operands),
        _arranged(site.value, [batch, heads, [site.key], [site.feature]], site.dtype, operands),
    )
    if q is None or k is None or v is None or any(_is_a_copy(x) for x in (k, v)):
        return None
    is_causal = seen.stop is not site.key.size
    options = {
        "dropout_p": rate,
        "is_causal": is_causal,
        "scale": scale,
        "enable_gqa": bool(groups),
    }
    if not _runs_fused(operands, lambda: _SDPA(q.fake, k.fake, v.fake, **options)):
        return None
    made = [*itertools.chain(*rows), site.feature]
    shape = [space.sizes.symint(space.extents[axis]) for axis in made]
    if is_sdpa:
        out: Value | None = derive_whole(operands.trace, _SDPA, q, k, v, **options)
    elif site.empty_is_zero:  # a row of zeros would not show that SDPA has lost a NaN
        out = None
    else:
        learns = operands.is_learnt(query)
        out = sdpa_numerics.like_a_softmax(operands.trace, _SDPA, q, k, v, options, learns)
    if out is None:
        return None
    return derive(operands.trace, lambda x: x.view(shape).permute([*map(made.index, axes)]), out)


def _is_filled_with_the_minimum(site: Site, ceiling: float) -> bool:
    """An added minimum leaves a ceiling of a quarter of itself. In float16 so does a fill of
    -20,000, which real scores may lie below."""
    lowest = torch.finfo(site.dtype).min
    constants = (node.value for node in find(Op.CONST, site.score))
    return ceiling <= lowest / 5 and not any(lowest < value <= lowest / 5 for value in constants)


def _constant_factor(x: Expr, product: Expr) -> float:
    """c if x = product * c, else NaN."""
    if x.op in ROUNDINGS:
        return _constant_factor(x.args[0], product)
    if x.op in (Op.MUL, Op.DIV) and x.args[1].is_const() and x.args[1].value:
        return _constant_factor(x.args[0], product) * x.args[1].value ** (
            1 if x.op == Op.MUL else -1
        )
    if x.op == Op.MUL and x.args[0].is_const():
        return x.args[0].value * _constant_factor(x.args[1], product)
    return 1.0 if x is product else math.nan


def _dropout_rate(weight: Expr) -> float | None:
    """p if the weight is `where(random >= p, 1 / (1 - p), 0)`, in either of dropout's spellings."""
    if weight.op != Op.WHERE:
        return 0.0 if weight is ONE else None
    kept, factor, dropped = weight.args
    if kept.op not in (Op.LT, Op.LE) or not (factor.is_const() and dropped.is_const(0)):
        return None
    low, high = kept.args
    if {low.op, high.op} != {Op.CONST, Op.RANDOM}:
        return None
    rate = low.value if low.is_const() else 1 - high.value
    return rate if math.isclose(factor.value * (1 - rate), 1, rel_tol=2**-7) else None


def _digits(load: Expr, operands: Operands) -> list[tuple[Size, Index]] | None:
    """The tensor's dimensions, split until the index of each is an offset and at most one axis."""
    space = operands.space
    found: list[tuple[Size, Index]] = []
    space.splittable.clear()
    for entry, size in zip(load.args, space.sizes.shape(operands.values[load.value])):
        index = space.linear(entry)
        if index is None or any(variable.op != Op.AXIS for variable, _ in index.terms):
            return None
        steps = sorted(
            {1, *(step for _, step in index.terms)}, key=lambda n: space.sizes.examples([n])
        )
        if any(space.sizes.is_negative(step) for step in steps):
            return None
        shape = [space.sizes.quotient(*pair) for pair in itertools.pairwise([size, *steps[::-1]])]
        if None in shape:
            return None
        found += zip(shape, space.unflatten(index, shape))
    terms = [term for _, index in found for term in index.terms]
    is_plain = all(variable.op == Op.AXIS and step == 1 for variable, step in terms)
    is_distinct = len(dict(terms)) == len(terms) == sum(bool(index.terms) for _, index in found)
    return found if is_plain and is_distinct else None


def _arranged(
    x: Expr, layout: Sequence[Sequence[Expr]], dtype: torch.dtype, operands: Operands
) -> Value | None:
    """The load as a tensor with one dimension for each group of axes."""
    is_cast, x = x.op == ROUNDING_TO.get(dtype), bare(x)  # as under autocast
    is_load = x.op == Op.LOAD and x.value.dtype == (torch.float32 if is_cast else dtype)
    digits = _digits(x, operands) if is_load else None
    if digits is None:
        return None
    space, order = operands.space, list(itertools.chain(*layout))
    symint = space.sizes.symint
    own = [axis for _, index in digits for axis in index.axes]

    def arrange(tensor: Tensor) -> Tensor:
        tensor = tensor.view([symint(size) for size, _ in digits])
        for dim, (_, index) in reversed(list(enumerate(digits))):
            start, extents = symint(index.offset), [space.extents[axis] for axis in index.axes]
            tensor = (
                tensor.narrow(dim, start, symint(*extents))
                if extents
                else tensor.select(dim, start)
            )
        tensor = tensor.to(dtype).permute([own.index(axis) for axis in order if axis in own])
        tensor = tensor[tuple(slice(None) if axis in own else None for axis in order)]
        tensor = tensor.expand([symint(space.extents[axis]) for axis in order])
        return tensor.reshape(
            [math.prod(symint(space.extents[a]) for a in group) for group in layout]
        )

    return derive(operands.trace, arrange, operands.kept(x.value))


def _is_a_copy(value: Value) -> bool:
    maker = value.root.op
    return maker is not None and maker.owner is None and maker.name == "clone"


class _Softmaxes(dispatch.DispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if dispatch.is_composite(func):
            with self:
                return func.decompose(*args, **(kwargs or {}))
        self.count += dispatch.op_name(func) in SOFTMAXES
        return func(*args, **(kwargs or {}))


def _runs_fused(operands: Operands, call: Callable[[], Any]) -> bool:
    """For what its kernels do not take, SDPA builds the scores and calls a softmax."""
    with dispatch.fake_execution(operands.trace.fake_mode), torch.no_grad(), _Softmaxes() as seen:
        call()
    return not seen.count
