"""Pointwise operators and casts: type promotion, rounding, and when recomputing them pays."""

from typing import Any

import torch

from attnfuse.compat import symints
from attnfuse.ir import build
from attnfuse.ir.expr import DTYPE_NAMES, Expr, kind_of
from attnfuse.ir.integers import intervals
from attnfuse.ir.intervals import Interval
from attnfuse.ir.primitives import Op
from attnfuse.ir.traversal import find, walk
from attnfuse.passes.capture.trace import AtenOp, Value
from attnfuse.passes.indexing.indices import Point, axes_of
from attnfuse.passes.indexing.views import broadcast
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.reader import Reader, Role, is_scored, rule
from attnfuse.passes.recognise.rows import per_key
from attnfuse.passes.recognise.rules.formulas import COMPARISONS, CONDITIONS, FORMULAS, ORDERINGS
from attnfuse.passes.recognise.ties import turns_on_a_tie

_LONGEST = 2**24
_SCALINGS = ("mul", "div")
_CHEAP = (*_SCALINGS, "add", "sub", "where", "masked_fill", "clamp", "nan_to_num")
_DEQUANTISING = {
    *_SCALINGS,
    "add",
    "sub",
    "addcmul",
    "where",
    "gt",
    "ge",
    "floor_divide",
    "remainder",
}
_DEQUANTISING |= {"bitwise_and", "bitwise_right_shift", "bitwise_left_shift"}
_DEQUANTISING |= {"__and__", "__rshift__", "__lshift__"}


def cast(reader: Reader, x: Expr, source: torch.dtype | None, target: torch.dtype) -> Expr:
    """`x`, of dtype `source` (None for a Python number), as `target` would hold it."""
    if source == target:
        return x
    exotic = target not in DTYPE_NAMES or (target.is_floating_point and target.itemsize == 1)
    exact_needed = target == torch.float64 or (
        source == torch.float64 and not target.is_floating_point
    )
    if exotic or exact_needed:
        raise Decline(Reason.DTYPE, target if exotic else torch.float64)
    return _fitted(reader, build.convert(x, kind_of(target)), target)


def _fitted(reader: Reader, x: Expr, dtype: torch.dtype) -> Expr:
    """Round a float, or wrap an integer, to a narrower dtype."""
    if x.kind == "float":
        return build.rounded(x, dtype)
    if x.kind == "bool" or dtype == torch.int64:
        return x
    info = torch.iinfo(dtype)
    if x.op == Op.LOAD and x.value.dtype == dtype:
        return x
    # Only int32 is trusted with symbolic lengths.
    low, high = intervals([x], _params(reader) if dtype == torch.int32 else None)[x]
    if info.min <= low and high <= info.max:
        return x
    return (x - info.min) % (info.max - info.min + 1) + info.min


def _params(reader: Reader) -> list[Interval]:
    """A length is taken to be modest. Any other symbol, such as a seed, may be anything."""
    space = reader.space
    lengths = [space.extents[axis] for axis in space.extents if axis.op == Op.AXIS]
    return [symints.bounds(size, lengths, _LONGEST) for size in space.params]


@rule("_to_copy", "copy")
def _convert(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    source = op.args[op.pure_name == "copy"]
    if not isinstance(source, Value):  # a number, under vmap
        return cast(reader, reader.argument(op, source, ()), None, result.dtype)
    if role is Role.STORED:  # the store itself casts
        if (
            not (source.dtype.is_floating_point and result.dtype.is_floating_point)
            or source.dtype == torch.float64
        ):
            raise Decline(Reason.NOT_FLOAT)
        return reader.argument(op, source, point, Role.QUANTISED)
    found = reader.argument(op, source, point, role)
    converted = cast(reader, found, source.dtype, result.dtype)
    if role in (Role.QUERY, Role.KEY) and converted is not found and not dequantises(source, role):
        _require_saving(reader, found, point, role)
    return converted


@rule(*FORMULAS)
def _pointwise(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    name = op.pure_name
    unpacked = [value for value in op.inputs if dequantises(value, role)]
    main = None if role is Role.SCORE or unpacked else _main_argument(reader, op, point, role)
    if unpacked and name not in _DEQUANTISING:
        raise Decline(Reason.COMPUTED_ONCE)
    dtype = _compute_dtype(op, result)
    if dtype == torch.float64:
        raise Decline(Reason.DTYPE, dtype)
    args: list[Any] = []
    for formal, actual in op.named.items():
        if actual is None or isinstance(actual, str):
            args.append(actual)
            continue
        x = reader.argument(
            op,
            actual,
            point,
            role
            if any(actual is v for v in (main, *unpacked))
            or (unpacked and isinstance(actual, Value) and actual.dtype.is_floating_point)
            else Role.SCORE,
        )
        source = actual.dtype if isinstance(actual, Value) else None
        if formal == "alpha" and x.is_const(1) and name in ("add", "sub", "rsub"):
            continue
        if formal not in CONDITIONS and not name.startswith("logical_"):
            # A factor keeps its precision; a fill or a bound is first rounded like the tensor.
            precise = name in _SCALINGS and x.kind == "float" and not axes_of(point) & x.axes
            x = x if precise else cast(reader, x, source, dtype)
        args.append(x)
    if turns_on_a_tie(op) and any(isinstance(x, Expr) and per_key(x) for x in args):
        raise Decline(Reason.TIE, op.describe())
    if dtype == torch.bool and name in ORDERINGS:
        args = [None if x is None else build.convert(x, "int") for x in args]
    found = FORMULAS[name](*args, **({"dtype": dtype} if name == "nan_to_num" else {}))
    if result.dtype == torch.bool or found.kind == "bool":  # in place, a comparison gives numbers
        found = build.convert(found, kind_of(result.dtype))
    if main is not None and not (name in _SCALINGS and _is_uniform_scaling(found)):
        _require_saving(reader, reader.argument(op, main, point, role), point, role)
    return _fitted(reader, found, result.dtype) if _rounding_matters(name, found, args) else found


def dequantises(value: Value, role: Role, reach: int = 12) -> bool:
    """Whether keys or values are made, in a few cheap steps, from a tensor of bytes."""
    root = value.root
    if role is not Role.KEY or reach == 0:
        return False
    if value.dtype in (torch.int8, torch.uint8):
        return True
    maker = None if root.op is None else root.op.pure_name
    is_cheap = maker in (*_DEQUANTISING, "_to_copy", "cat", "clone", "index", "index_select")
    sources = root.op.inputs[:2] if root.op is not None and is_cheap else []
    return any(dequantises(source, role, reach - 1) for source in sources)


def _compute_dtype(op: AtenOp, result: Value) -> torch.dtype:
    if op.pure_name not in COMPARISONS:
        if op.written and any(
            torch.result_type(v.fake, result.fake) != result.dtype for v in op.inputs
        ):
            return (
                torch.float32
                if result.dtype.itemsize == 2 and result.dtype.is_floating_point
                else result.dtype
            )
        return result.dtype
    samples = [a.fake if isinstance(a, Value) else _sample(a) for a in op.args[:2]]
    return samples[0].dtype if len(samples) == 1 else torch.result_type(*samples)


def _sample(number: Any) -> Any:
    return {torch.SymInt: 0, torch.SymFloat: 0.0}.get(type(number), number)


def _rounding_matters(name: str, found: Expr, args: list[Any]) -> bool:
    """Scores stay in float32, except where eager's rounding lets a mask absorb them."""
    if name in ("where", "masked_fill") and not any(
        isinstance(a, Expr) and a.op == Op.MUL for a in args
    ):
        return False
    if not is_scored(found):
        return True
    if found.ops & {Op.SOFTMAX, Op.REDUCE} or name in ("exp", "where", "masked_fill"):
        return False
    if name in ("add", "sub", "rsub") and not all(map(is_scored, args[:2])):
        return True
    steps = walk(found, stop=lambda node: node.op == Op.DOT or not is_scored(node))
    return any(
        is_scored(node) and node.op in (Op.WHERE, Op.ROUND_BF16, Op.ROUND_F16) for node in steps
    )


def _main_argument(reader: Reader, op: AtenOp, point: Point, role: Role) -> Value:
    """The one argument that varies along the features, if the operator is worth repeating."""
    if role is Role.STORED or op.pure_name not in _CHEAP:
        raise Decline(Reason.COMPUTED_ONCE)
    varying = [v for v in op.inputs if axes_of(broadcast(reader.space, point, v)) & reader.features]
    if len(varying) != 1 or not varying[0].dtype.is_floating_point:
        raise Decline(Reason.COMPUTED_ONCE)
    return varying[0]


def _is_uniform_scaling(x: Expr) -> bool:
    return (
        x.op not in (Op.MUL, Op.DIV)
        or not x.args[1].axes
        or (x.op == Op.MUL and not x.args[0].axes)
    )


def _require_saving(reader: Reader, source: Expr, point: Point, role: Role) -> None:
    """Work on keys moves into the kernel only to spare a copy of a cache or of repeated heads."""
    values = [reader.operands.values[node.value] for node in find(Op.LOAD, source)]
    is_cache = any(value.storage.is_input for value in values if value.dtype.is_floating_point)
    repeated = source.axes < axes_of(point)
    if role is not Role.QUANTISED and not (role is Role.KEY and (is_cache or repeated)):
        raise Decline(Reason.COMPUTED_ONCE)
