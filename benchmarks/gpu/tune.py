"""Step 3: a sweep of tiles, and then our time over SDPA's with the winners.

It writes `tiles.json` for `attnfuse/kernels/triton/` and `choices.json` for `attnfuse/runtime/`.
"""

import dataclasses
import json
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse.ir.expr import Operand
from attnfuse.ir.program import Site
from attnfuse.kernels import triton as lowering
from attnfuse.kernels.geometry import bind
from attnfuse.kernels.lowering import Seeds
from attnfuse.kernels.triton import tuning
from attnfuse.kernels.triton.fallback import Fallbacks
from attnfuse.kernels.triton.target import target_for
from attnfuse.kernels.triton.tuning import Tiles
from attnfuse.programs.attention import KEY, QUERY, SEQUENCE, Batch, Heads
from benchmarks.gpu.jobs import Job, Pool, write_json
from benchmarks.gpu.timing import DEVICE, HALF, REHEARSAL, differentiated, race, random
from benchmarks.race import OURS, compiled

# Sequences, heads, heads of K and V, queries, keys and head size. The sweep takes the first.
_LONG = [(2, 16, 16, 4096, 4096, 128), (4, 32, 8, 2048, 2048, 128), (32, 12, 12, 512, 512, 64)]
_SHAPES = {
    "prefill": _LONG,
    "training": _LONG,
    "decode": [(32, 32, 8, 1, 4096, 128), (1, 32, 8, 1, 8192, 128), (16, 12, 12, 1, 1024, 64)],
}
if REHEARSAL:
    _SHAPES = {work: [(1, 2, 2, 1 if work == "decode" else 80, 80, 64)] for work in _SHAPES}


def _inputs(shape: tuple[int, ...], dtype: torch.dtype, grad: bool) -> list[Tensor]:
    count, heads, kv_heads, queries, keys, size = shape
    sides = (heads, queries), (kv_heads, keys), (kv_heads, keys)
    return [random(count, *side, size, dtype=dtype, grad=grad) for side in sides]


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    options = {"is_causal": q.shape[2] > 1, "enable_gqa": q.shape[1] != k.shape[1]}
    return F.scaled_dot_product_attention(q, k, v, **options)


def _site(heads: Heads, dtype: torch.dtype) -> Site:
    batch = Batch({name: Operand(name, dtype) for name in "qkv"}, heads)
    return batch.site(
        lambda which, feature: batch.at("kv"[which], SEQUENCE, batch.kv_head, KEY, feature),
        lambda product: product * heads.key_size**-0.5,
        [KEY <= QUERY + batch.past],
        dtype,
        with_stats=True,
    )


def _architecture() -> str:
    return target_for(_site(Heads(1, 1, 64, 64), HALF), DEVICE).architecture


def sweep(name: str, job: Job) -> None:
    """The table's entry and its neighbours, each of which must agree with SDPA."""
    (work, column, *_), table = name.split(), tuning.TABLES[_architecture()]
    size, dtype = (64, torch.float32) if column == "float32" else (int(column), HALF)
    count, heads, kv_heads, queries, keys, _ = _SHAPES.get(work, _SHAPES["training"])[0]
    inputs = _inputs((count, heads, kv_heads, queries, keys, size), dtype, work == "backward")
    site, tensors = _site(Heads(heads, kv_heads, size, size), dtype), [x.detach() for x in inputs]
    geometry = bind(site, tensors, [count, queries, keys])
    out = random(count, queries, heads, size, dtype=dtype)
    stats = random(2, count, queries, heads, dtype=torch.float32)
    lowering.attention(site, geometry)(tensors, None, out, stats)
    table.pop(f"{name} tma", None)

    def contender(tiles: Tiles) -> Callable[[], Tensor]:
        forward = lowering.attention(site, geometry)
        backward = lowering.gradients(site, geometry, site.operands) if work == "backward" else None
        result = torch.zeros_like(out)

        def run() -> Tensor:
            table[name], Fallbacks.warned = tiles, False  # falling back warns, which is an error
            if backward is not None:
                return backward(tensors, None, Seeds(out, stats, out, torch.zeros_like(stats[1:])))[
                    1
                ]
            forward(tensors, None, result, stats)
            return result.transpose(1, 2)

        return run

    candidates = {repr(x): x for x in tuning.neighbours(table[name])[: 3 if REHEARSAL else None]}
    contenders = {"SDPA": partial(differentiated, _sdpa, *inputs)}
    times = race(job, contenders | {who: contender(x) for who, x in candidates.items()}, ["SDPA"])
    winner = min(candidates.keys() & times, key=times.__getitem__)
    job.record(entry=name, tiles=dataclasses.asdict(candidates[winner]))


def compare(column: str, shape: tuple[int, ...], job: Job) -> None:
    """Compiled code against compiled code, so that each pays for its call."""
    for architecture, entries in json.loads((job.out / "tiles.json").read_text()).items():
        tuning.TABLES[architecture] |= {name: Tiles(**fields) for name, fields in entries.items()}
    inputs = _inputs(shape, torch.float32 if "float32" in column else HALF, "training" in column)
    functions = {"SDPA": torch.compile(_sdpa, backend="aot_eager"), OURS: compiled(_sdpa, OURS)}
    contenders = {who: partial(differentiated, f, *inputs) for who, f in functions.items()}
    times = race(job, contenders, needed=functions)
    job.record(ratio=times[OURS] / times["SDPA"])


def _comparisons() -> dict[str, dict[str, tuple[int, ...]]]:
    """For each column of the choices, the shape of each job."""
    return {
        column: {f"choice {column} {'x'.join(map(str, shape))}": shape for shape in shapes}
        for work, shapes in _SHAPES.items()
        for column in (work, f"{work} float32")
    }


def direct(pool: Pool) -> None:
    architecture = _architecture()
    names = sorted(tuning.TABLES[architecture], key=lambda name: "128" not in name)
    pool.run([f"sweep {name}" for name in names if "wider" not in name], 260, 190)
    winners = {x["entry"]: x["tiles"] for x in pool.results.values() if "tiles" in x}
    write_json(pool.out / "tiles.json", {architecture: winners})

    pool.run([name for jobs in _comparisons().values() for name in jobs], 140, 90)
    worst = {}
    for column, jobs in _comparisons().items():
        ratios = [pool.results.get(name, {}).get("ratio") for name in jobs]
        if None not in ratios:  # a shape that failed might have been the worst
            worst[column] = max(ratios)
    write_json(pool.out / "choices.json", {architecture: worst})


def work(job: Job) -> None:
    for column, jobs in _comparisons().items():
        if job.name in jobs:
            return compare(column, jobs[job.name], job)
    return sweep(job.name.removeprefix("sweep "), job)
