"""The tensors that have an element for each pair of a product's rows and columns."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from attnfuse.passes.blocks.axes import Place, cross, has_rule, result_of
from attnfuse.passes.capture.trace import PRODUCTS, AtenOp, Storage, Value
from attnfuse.passes.indexing.sizes import Sizes
from attnfuse.passes.recognise.candidates import elements

Pair = tuple[Place, Place]

_SHRINKS = 8  # an axis that loses this factor of its length, as in a top-k, is gone


def places_in(sizes: Sizes, product: AtenOp) -> Pair:
    *batch, rows, columns = sizes.shape(result_of(product))
    return Place(len(batch), rows), Place(len(batch) + 1, columns)


def readers_in(ops: Iterable[AtenOp]) -> dict[Value, list[AtenOp]]:
    found = defaultdict(list)
    for op in ops:
        for value in dict.fromkeys(op.inputs):
            found[value].append(op)
    return found


def spread(
    sizes: Sizes, known: Mapping[Value, Pair], readers: Mapping[Value, list[AtenOp]]
) -> dict[Value, Pair]:
    """Follow both axes forward and backward, as far as they stay together."""
    found, pending = dict(known), list(known)
    whole = max((_area(sizes, pair) for pair in known.values()), default=0)
    while pending:
        value = pending.pop()
        ends = [(op, op.inputs.index(value)) for op in readers.get(value, ())]
        for op, position in [*ends, (value.op, None)]:
            if op is None or not has_rule(op):
                continue
            first, second = (cross(sizes, op, position, place) for place in found[value])
            if first is None or second is None:
                continue
            # A view has split the axes, and this reduces another part of one, as MaxSim does.
            is_split = position is not None and _area(sizes, found[value]) * 4 <= whole
            if (
                is_split
                and not op.is_view
                and elements(result_of(op)) * _SHRINKS <= elements(value)
            ):
                continue
            places = [*zip(first.inputs, second.inputs)]
            places += [(first.result, second.result)] * len(op.outputs)
            for other, (rows, keys) in zip((*op.inputs, *op.outputs), places):
                if not (rows and keys) or other in found:
                    continue
                if not any(_is_gone(sizes, *each) for each in zip(found[value], (rows, keys))):
                    found[other] = rows, keys
                    pending.append(other)
    return found


def _area(sizes: Sizes, pair: Pair) -> int:
    return math.prod(sizes.examples(place.extent for place in pair))


def _is_gone(sizes: Sizes, before: Place, after: Place) -> bool:
    old, new = sizes.examples([before.extent, after.extent])
    return before.dim == after.dim and new * _SHRINKS <= old and after.inner == 1


def from_products(ops: Iterable[AtenOp], pairs: Mapping[Value, Pair]) -> set[Storage]:
    """Those of them that hold scores, and not just a mask or a bias. `ops` are in order."""
    found: set[Storage] = set()
    for op in ops:
        if op.name in PRODUCTS or any(value.storage in found for value in op.inputs):
            found.update(value.storage for value in op.outputs + op.written if value in pairs)
    return found
