"""Proving that a block's last keys count for nothing where its masks hide them.

Suppose that every mask hides some keys from all of a block's rows. Some tensors then hold a known
number at those keys. The keys can be left out if each operator along them ignores that number, as a
softmax ignores -inf and a sum ignores zero.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from attnfuse.compat import dispatch
from attnfuse.passes.blocks.axes import Crossing, Kind, Place, cross, is_elementwise, result_of
from attnfuse.passes.blocks.body import BlockBody
from attnfuse.passes.capture.trace import PRODUCTS, SOFTMAXES, AtenOp, Storage, Value, map_tree
from attnfuse.passes.indexing.sizes import Sizes

Hiding = frozenset[tuple[AtenOp, int, Any]]  # an op, the position of its mask, and the mask's value

# For an op along the keys: the number that it ignores, and what its result holds at such keys.
_IGNORES: dict[str, tuple[float, float | None]] = {
    **dict.fromkeys(SOFTMAXES, (-math.inf, 0.0)),
    "_log_softmax": (-math.inf, -math.inf),
    **dict.fromkeys(("logsumexp", "amax"), (-math.inf, None)),
    **dict.fromkeys(("sum", "mm", "bmm"), (0.0, None)),
}
_SCANS = {"cumsum": 0.0, "cumprod": 1.0, "logcumsumexp": -math.inf}
_COPIES = ("clone", "expand", "permute", "transpose", "t")


class _Known(NamedTuple):
    number: Any
    hiding: Hiding  # what must hold for it


class _Needed(Exception):
    """The hidden keys may matter."""


class HiddenKeys(NamedTuple):
    places: dict[AtenOp, Crossing]  # of the keys, in the ops that have them
    hiding: Hiding


def hidden_keys(sizes: Sizes, body: BlockBody, keys: Mapping[Value, Place]) -> HiddenKeys | None:
    proof = _Proof(sizes, body, keys)
    try:
        for op in body.ops:
            proof.visit(op)
        for value in body.results:
            if value in keys:
                proof.require(value, 0.0)
    except _Needed:
        return None
    is_reversed = any(value.storage in proof.reversed for value in body.results)
    return HiddenKeys(proof.places, proof.hiding) if proof.hiding and not is_reversed else None


class _Proof:
    def __init__(self, sizes: Sizes, body: BlockBody, keys: Mapping[Value, Place]) -> None:
        self.sizes, self.body, self.keys = sizes, body, keys
        self.made = {value for op in body.ops for value in op.outputs}
        self.written = {value.storage for op in body.ops for value in op.written}
        self.known: dict[Storage, _Known | None] = {}
        self.reversed: set[Storage] = set()
        self.places: dict[AtenOp, Crossing] = {}
        self.hiding: Hiding = frozenset()

    def require(self, value: Value, number: float) -> None:
        known = self.known.get(value.storage)
        if known is None or known.number != number:
            raise _Needed
        self.hiding |= known.hiding

    def visit(self, op: AtenOp) -> None:
        result = result_of(op)
        ends = [*enumerate(op.inputs), (None, result)]
        own = [(n, self.keys[v]) for n, v in ends if v in self.keys and v in self.made]
        if not own:
            return
        crossing = cross(self.sizes, op, *own[0])
        is_part = op.written and self._elements(result) != self._elements(result.root)
        if crossing is None or is_part:
            raise _Needed
        for (_, value), place in zip(ends, [*crossing.inputs, crossing.result]):
            if value in self.made and place != self.keys.get(value):
                raise _Needed
            if (
                place
                and value not in self.made
                and self.sizes.shape(value)[place.dim] != place.extent
            ):
                raise _Needed
        self.places[op] = crossing
        along = [value for value, place in zip(op.inputs, crossing.inputs) if place]
        orders = {value.storage in self.reversed for value in along}
        is_apart = crossing.kind == Kind.APART
        if len(orders) > 1:
            raise _Needed
        is_reversed = (True in orders) != (op.name == "flip" and not is_apart)
        known = self._apart(op, crossing) if is_apart else self._along(op, along, is_reversed)
        if not op.is_view:
            self.known[result.storage] = known
            self.reversed.update(value.storage for value in op.outputs if is_reversed)

    def _along(self, op: AtenOp, along: list[Value], is_reversed: bool) -> _Known | None:
        if op.name == "flip":
            return self.known.get(along[0].storage)
        if op.name in _SCANS:
            if not is_reversed:  # later keys do not reach earlier ones
                return None
            ignored, left = _SCANS[op.name], _SCANS[op.name]
        elif op.name in _IGNORES:
            ignored, left = _IGNORES[op.name]  # type: ignore[assignment]
        else:
            raise _Needed
        self.require(next((v for v in along if self.known.get(v.storage)), along[0]), ignored)
        return None if left is None else _Known(left, frozenset())

    def _apart(self, op: AtenOp, crossing: Crossing) -> _Known | None:
        if op.is_view:
            return None
        known = [
            self.known.get(v.storage) if p else None for v, p in zip(op.inputs, crossing.inputs)
        ]
        zero = next((each for each in known if each and each.number == 0), None)
        if op.name in _COPIES or op.name == "flip":
            return known[0]
        if op.name in ("mm", "bmm", "sum"):
            return zero
        if op.name in PRODUCTS or not is_elementwise(op) or len(op.outputs) > 1:
            return None
        if op.pure_name in ("masked_fill", "where"):
            return self._filled(op, crossing) or self._folded(op, known)
        if zero and (op.pure_name == "mul" or (op.pure_name == "div" and known[0] is zero)):
            return self._folded(op, known) or zero
        lowest = next((each for each in known if each and each.number == -math.inf), None)
        if lowest and op.pure_name == "add" and op.named.get("alpha", 1) == 1:
            return lowest
        return self._folded(op, known) or self._by_a_float_mask(op, crossing)

    def _is_a_mask(self, op: AtenOp, crossing: Crossing, position: int) -> bool:
        mask, place = op.inputs[position], crossing.inputs[position]
        storage = mask.storage
        is_fixed = not (
            storage in self.body.scored or storage in self.written or storage.requires_grad
        )
        is_plain = place is not None and self.sizes.shape(mask)[place.dim] == place.extent
        return is_fixed and is_plain and storage not in self.reversed

    def _filled(self, op: AtenOp, crossing: Crossing) -> _Known | None:
        sides = [(1, True, op.args[2])]
        if op.name == "where":
            sides = [(0, True, op.args[1]), (0, False, op.args[2])]
        for position, chosen, fill in sides:
            if (number := _constant(fill)) is not None and self._is_a_mask(op, crossing, position):
                return _Known(number, frozenset({(op, position, chosen)}))
        return None

    def _by_a_float_mask(self, op: AtenOp, crossing: Crossing) -> _Known | None:
        number = {"add": -math.inf, "mul": 0.0}.get(op.pure_name)
        if number is not None and op.named.get("alpha", 1) == 1:
            for position, value in enumerate(op.inputs):
                has_rows = self.body.places[op].inputs[position] is not None
                fits = number == 0 or value.dtype.is_floating_point
                if has_rows and fits and self._is_a_mask(op, crossing, position):
                    return _Known(number, frozenset({(op, position, number)}))
        return None

    def _folded(self, op: AtenOp, known: list[_Known | None]) -> _Known | None:
        numbers = dispatch.tree_leaves((op.args, op.kwargs))
        is_symbolic = any(isinstance(x, torch.SymInt | torch.SymFloat) for x in numbers)
        if not known or None in known or is_symbolic or "device" in op.kwargs:
            return None
        by_value: dict[Value, Any] = dict(zip(op.inputs, known))
        with dispatch.real_tensors():
            args, kwargs = map_tree(
                (op.args, op.kwargs),
                Value,
                lambda value: torch.tensor(by_value[value].number, device="cpu").to(value.dtype),
            )
            number = op.target(*args, **kwargs).item()
        return _Known(number, frozenset().union(*(each.hiding for each in by_value.values())))

    def _elements(self, value: Value) -> int:
        return math.prod(self.sizes.examples(value.sizes))


def _constant(fill: Any) -> Any:
    if isinstance(fill, Value):
        maker = fill.op
        is_constant = maker and maker.name in ("scalar_tensor", "full") and not fill.storage.writes
        fill = maker.args[-1] if maker and is_constant else None
    return fill if isinstance(fill, int | float) else None
