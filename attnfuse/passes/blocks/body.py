"""The operators that one block runs, with the place of the rows in each of their tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from attnfuse.ir.blocks import Merge
from attnfuse.passes.blocks.axes import EXTREMES, Crossing, Kind, Place, cross, has_rule, result_of
from attnfuse.passes.blocks.scores import Pair, from_products
from attnfuse.passes.capture.trace import AtenOp, Storage, Value
from attnfuse.passes.indexing.sizes import Size, Sizes, tidy
from attnfuse.passes.reasons import Decline, Reason


@dataclass
class BlockBody:
    results: Sequence[Value]
    scored: set[Storage]  # what depends on the scores
    ops: list[AtenOp] = field(default_factory=list)
    # For each op, the places in its inputs and in its result.
    places: dict[AtenOp, Crossing] = field(default_factory=dict)
    merges: dict[Value, Merge] = field(default_factory=dict)  # of the results that have no rows
    rows: Size = 0

    def place_of(self, value: Value) -> Place | None:
        """Of one that an op of the body makes."""
        return self.places[value.op].result  # type: ignore[index]


def carried(
    sizes: Sizes, ops: Sequence[AtenOp], pairs: Mapping[Value, Pair], side: int
) -> dict[Value, Place]:
    """One of the two axes in the pairs, and in the smaller tensors that are computed from them."""
    found = {value: pair[side] for value, pair in pairs.items()}
    for op in filter(has_rule, ops):
        known = ((n, found[value]) for n, value in enumerate(op.inputs) if value in found)
        crossings = (cross(sizes, op, *each) for each in known)
        if place := next((each.result for each in crossings if each and each.result), None):
            found = dict.fromkeys(op.outputs, place) | found
    return found


def along_rows(
    sizes: Sizes,
    ops: Sequence[AtenOp],
    results: Sequence[Value],
    pairs: Mapping[Value, Pair],
    side: int,
) -> BlockBody:
    """Walks back from the results, and declines unless every op keeps the rows apart. What neither
    depends on the scores nor has a pair's size is left out, to be computed once."""
    guesses, scored = carried(sizes, ops, pairs, side), from_products(ops, pairs)
    for op in ops:
        if any(value.storage in scored for value in op.inputs):
            scored.update(value.storage for value in op.outputs + op.written)
    body, wanted = BlockBody(results, scored), dict[Value, Place | None]()
    used, lengths = {value.storage for value in results}, set[Size]()
    for op in reversed(ops):
        made = op.outputs + op.written
        is_inside = any(value in pairs or value.storage in scored for value in made)
        if not is_inside or used.isdisjoint(value.storage for value in made):
            continue
        if not has_rule(op):
            raise Decline(Reason.NO_RULE, op.name)
        places = {wanted[value] for value in made if value in wanted}
        crossing = _crossing(sizes, op, places, guesses, body)
        for root in (value.root for value in op.written if value.root in pairs):
            # A block cannot tell which of its rows a slice such as `[:10]` would have written.
            if not (
                crossing.result and sizes.same(crossing.result.extent, pairs[root][side].extent)
            ):
                raise Decline(Reason.ROWS_MEET, op.name)
        if not places and not op.written:
            first = crossing.result or next(filter(None, crossing.inputs))
            lengths.add(first.extent)
        body.ops.insert(0, op)
        body.places[op] = crossing
        for value, place in zip(op.inputs, crossing.inputs):
            is_shared = value not in pairs and value.storage not in scored
            if not is_shared and (place is None or wanted.setdefault(value, place) != place):
                raise Decline(Reason.ROWS_MEET, op.name)
            used.add(value.storage)
    if len(lengths) != 1:
        raise Decline(Reason.ROWS_MEET, body.ops[-1].name)
    body.rows = lengths.pop()
    return body


def _crossing(
    sizes: Sizes,
    op: AtenOp,
    wanted: set[Place | None],
    guesses: Mapping[Value, Place],
    body: BlockBody,
) -> Crossing:
    """`wanted` is where later ops take the rows of its result to be."""
    result, found = result_of(op), None
    place = next(iter(wanted)) if wanted else guesses.get(result)
    known = [(n, guesses[value]) for n, value in enumerate(op.inputs) if value in guesses]
    if op.name == "slice" and known and known[0][1].dim == op.named["dim"] % len(result.sizes):
        dim = known[0][1].dim
        found = _sliced(sizes, op, place or Place(dim, sizes.shape(result)[dim]))
    elif place is not None:
        found = cross(sizes, op, None, place)
    elif known and result in body.results and (found := cross(sizes, op, *known[0])):
        is_extreme = op.name in EXTREMES and len(op.outputs) == 1
        if found.kind == Kind.SUMMED or (is_extreme and not _is_learnt(result)):
            body.merges[result] = EXTREMES.get(op.name, "sum")  # type: ignore[assignment]
            return found
    if len(wanted) > 1 or found is None or found.kind != Kind.APART or found.result is None:
        raise Decline(Reason.ROWS_MEET, op.name)
    return found


def _is_learnt(value: Value) -> bool:
    """A detached tensor shares its storage with one that is."""
    maker = value.op
    is_detached = maker is not None and all(v.op and v.op.name == "detach" for v in maker.inputs)
    return value.storage.requires_grad and not is_detached


def _sliced(sizes: Sizes, op: AtenOp, place: Place) -> Crossing | None:
    """Some of the rows, as when a loss leaves out the last token."""
    before, after = (sizes.shape(value)[place.dim] for value in (op.args[0], result_of(op)))
    start = sizes.of(op.named["start"] or 0)
    if op.named["step"] != 1 or not sizes.same(place.extent, after):
        return None
    if sizes.is_negative(start):
        start = 0 if sizes.is_negative(start + before) else start + before
    source = Place(place.dim, before, 1, tidy(place.offset + start))
    return Crossing(Kind.APART, [source], place)
