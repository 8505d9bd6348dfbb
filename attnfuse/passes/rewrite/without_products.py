"""Attention whose scores come from no matrix product. It has no kernel, but is reported."""

from collections.abc import Callable, Iterator

from attnfuse.passes.capture.trace import PRODUCTS, AtenOp
from attnfuse.passes.indexing.gathers import GATHERS
from attnfuse.passes.reasons import Reason
from attnfuse.passes.recognise.candidates import behind, is_a_linear_layer, pairs_features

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
    return {found for value in op.inputs for found in behind(value, is_wanted)}


def _pairs_features(op: AtenOp) -> bool:
    return op.name == "mul" and pairs_features(op)
