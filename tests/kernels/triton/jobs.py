"""Calls of realistic shapes, by name. Each gives (program, tensors, ints, whether backward)."""

from functools import partial

import torch

from attnfuse.ir import text
from attnfuse.ir.build import axis, convert
from attnfuse.ir.expr import apply, const, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Layout
from attnfuse.ir.reductions import SUM
from attnfuse.ir.transforms.visibility import visibility
from tests.kernels import programs, test_update
from tests.kernels.programs import BF16, E4M3, F16, F32, Shape, b, h, j, position

# The widest head of each column of the tuning table, as (key size, value size, dtype).
HEADS = {
    "64": (64, 64, F16),
    "128": (128, 128, BF16),
    "256": (256, 256, BF16),
    "576": (576, 512, BF16),
    "f32-64": (64, 64, F32),
    "f32-576": (576, 512, F32),
}
QUERIES = {"prefill": 128, "decode": 1, "backward": 128}
VARIANTS = {
    "paged": programs.paged,
    "fp8": programs.fp8,
    "mask": programs.boolean_mask,
    "minimum": programs.added_mask,
    "window": programs.window,
    "alibi": programs.alibi,
    "soft_cap": programs.soft_cap,
    "documents": programs.documents,
    "bias": programs.bias,
    "table": programs.relative_table,
    "sinks": programs.sinks,
    "dropout": programs.dropout,
    "cleared": programs.cleared_after_softmax,
    "two_products": lambda n: programs.two_products(n, 64),
    "segments": programs.segments,
    "split_head": programs.split_head,
    "ragged": lambda n: programs.ragged([(n.queries, n.keys)] * 2, BF16, group=4, size=128),
    "invariant": lambda n: programs.ragged([(n.queries, n.keys)], BF16, True, group=4, size=128),
}


def _no_softmax(n):
    def sigmoid(s, at):
        return where(j <= position, 1.0 / (1.0 + apply(Op.EXP, -s)), 0.0)

    return programs.attention(n, sigmoid).changed(reductions=(SUM,))


def _no_values(n, make=programs.causal):
    """The stats alone."""
    case, e = make(n), axis("e", 0)
    rows = case.site.stats
    out = Layout((*rows.shape, e.size), (*rows.index, e))
    return case.changed(feature=e, value=const(0.0), out=out)


def _integers(n, packed=False):
    """An int8 cache, or one of two 4-bit numbers to a byte, with a scale for each key."""
    shape, dtype = (n.batch, n.heads, n.keys), torch.uint8 if packed else torch.int8
    stored = {name: torch.zeros(*shape, n.size // (1 + packed), dtype=dtype) for name in "kv"}

    def address(at, name, x):
        number = at(name, b, h, j, x // 2 if packed else x)
        if packed:
            number = where(x % 2 < 1, number % 16, number // 16) - 8
        return convert(number, "float") * at("scale", b, h, j)

    return programs.causal(n, cache=(stored | {"scale": n.randn(*shape)}, address, None))


# These are only compiled, so they have no dense version.
_BEYOND = {
    "no_softmax": _no_softmax,
    "no_values": _no_values,
    "sums": partial(_no_values, make=_no_softmax),
    "int8": _integers,
    "int4": partial(_integers, packed=True),
}


def _site(work, variant, head, group=4):
    size, value_size, dtype = HEADS[head]
    keys = 2048 if work == "decode" else 256
    case = variant(Shape(QUERIES[work], keys, 2, 2, group, size, value_size, dtype))
    return case.site, list(case.tensors.values()), case.ints, work == "backward"


def _summary():
    site, *rest = _site("prefill", programs.added_mask, "64")
    return visibility(site).summary, *rest


def _update(dtype):
    tensors = test_update.pools(5, BF16, 128, 128)
    tensors |= {name: tensors[name].to(dtype) for name in ("k_cache", "v_cache")}
    program, caches, sources, ints = test_update.scatter(tensors, torch.device("cpu"), True)
    return text.loads(program), caches + sources, ints, False


TABLE = {f"{w}-{h}": partial(_site, w, programs.causal, h) for w in QUERIES for h in HEADS}
# Only without groups are the rows of a tile a box that TMA can fetch.
TABLE |= {
    f"ungrouped-{h}": partial(_site, "backward", programs.causal, h, 1) for h in ("64", "128")
}
POINTWISE = {
    "summary": _summary,
    "update": partial(_update, BF16),
    "update-fp8": partial(_update, E4M3),
}
_VARIANTS = {
    f"{name}-{work}": partial(_site, work, variant, "128")
    for name, variant in (VARIANTS | _BEYOND).items()
    for work in QUERIES
}
JOBS = TABLE | POINTWISE | _VARIANTS
# Every variant, and between them each branch of the decode and backward kernels.
VARIED = [
    *(f"{variant}-prefill" for variant in VARIANTS),
    *(f"{variant}-decode" for variant in ("minimum", "fp8")),
    *(f"{variant}-backward" for variant in ("minimum", "table", "sinks", "dropout")),
]
BEYOND = [
    *(f"{variant}-{work}" for variant in _BEYOND for work in ("prefill", "decode")),
    *(f"{variant}-backward" for variant in ("no_softmax", "no_values", "sums")),
]
