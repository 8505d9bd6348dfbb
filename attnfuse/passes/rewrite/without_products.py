"""Attention whose scores come from no matrix product. It has no kernel, but is reported."""

from collections.abc import Callable, Iterator

from attnfuse.compat.symints import guess_of
from attnfuse.passes.capture.trace import OPAQUE, PRODUCTS, SOFTMAXES, AtenOp
from attnfuse.passes.indexing.gathers import GATHERS
from attnfuse.passes.reasons import Reason
from attnfuse.passes.recognise.candidates import FEWEST_KEYS, is_a_linear_layer

_REACH = 10
_ADDING_BY_INDEX = ("index_add", "scatter_add", "scatter_reduce", "index_reduce", "index_put")


def without_products(ops: list[AtenOp]) -> Iterator[tuple[AtenOp, Reason]]:
    """`ops` are those that still run."""
    running, found = set(ops), set[AtenOp]()
    for op in ops:
        if op.pure_name in _ADDING_BY_INDEX:
            for weights in _behind(op, lambda x: x.pure_name == "exp") & running - found:
                if len(_behind(weights, lambda x: x.name in GATHERS)) >= 2:
                    found.add(weights)
                    yield weights, Reason.EDGE_LIST
        elif op.name in PRODUCTS and not is_a_linear_layer(op) and not op.bypassed:
            sums = _behind(op, lambda x: x.name == "sum" or bool(x.name in PRODUCTS and x.bypassed))
            for pairs in {
                x for each in sums for x in _behind(each, _pairs_features)
            } & running - found:
                found.add(pairs)
                yield pairs, Reason.BY_FEATURE


def _behind(op: AtenOp, is_wanted: Callable[[AtenOp], bool]) -> set[AtenOp]:
    """The nearest such ops that it is computed from, with no product or softmax between."""
    found, latest = set[AtenOp](), {op}
    for _ in range(_REACH):
        makers = {value.root.op for each in latest for value in each.inputs if value.root.op}
        found |= set(filter(is_wanted, makers))
        latest = {x for x in makers - found if x.name not in (*PRODUCTS, *SOFTMAXES, OPAQUE)}
    return found


def _pairs_features(op: AtenOp) -> bool:
    """As `q[:, None, :] * k[None, :, :]` does."""
    if op.name != "mul" or len(op.inputs) != 2 or any(len(x.sizes) < 3 for x in op.inputs):
        return False
    first, second = ([guess_of(size) for size in x.sizes[-3:]] for x in op.inputs)
    spans = {(a >= FEWEST_KEYS, b >= FEWEST_KEYS) for a, b in zip(first[:2], second[:2])}
    return spans == {(True, False), (False, True)} and first[2] == second[2] > 1
