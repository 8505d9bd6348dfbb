"""Calls of realistic shapes, by name. Each gives (program, tensors, ints, whether backward)."""

from functools import partial

import torch

from attnfuse.ir import text
from attnfuse.ir.transforms.visibility import visibility
from tests.kernels import programs, test_update
from tests.kernels.programs import BF16, E4M3, F16, F32, Shape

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
_VARIANTS = {f"{v}-{w}": partial(_site, w, VARIANTS[v], "128") for v in VARIANTS for w in QUERIES}
JOBS = TABLE | POINTWISE | _VARIANTS
# Every variant, and between them each branch of the decode and backward kernels.
VARIED = [
    *(f"{variant}-prefill" for variant in VARIANTS),
    *(f"{variant}-decode" for variant in ("minimum", "fp8")),
    *(f"{variant}-backward" for variant in ("minimum", "table", "sinks", "dropout")),
]
