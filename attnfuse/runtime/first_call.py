"""On a GPU, a program's first launch is compared with the reference on a few rows.

The kernels are compiled on the user's machine, by a compiler and a driver that no test has seen.
This finds a result that is plainly wrong. It does not judge the last digits.
"""

import hashlib
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir import recurrence, text
from attnfuse.ir.build import axis
from attnfuse.ir.expr import Expr, Operand
from attnfuse.ir.program import Site
from attnfuse.ir.traversal import substitute
from attnfuse.kernels import cache, reference
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import Seeds, Tensors, Unavailable
from attnfuse.runtime import library

_ROWS, _ENTRIES = 4, 2  # sampled along the outer row axis, and along each batch axis
_LARGEST_ERROR = 0.05  # as a share of the largest number; bfloat16's rounding is 0.004
_ATTEMPTS = 3  # a call on zeros or NaN proves nothing, as when a server warms up
_TOKENS = 40  # of a recurrence, from the end at which it starts
_FEW_ROWS = 32  # decoding has other tiles than a prompt, and so another binary


@dataclass
class _Verdict:
    entry: str  # in the kernel cache, which records a passed check
    attempts_left: int
    failure: str | None = None


def applies_to(device: torch.device) -> bool:
    return device.type == "cuda"


def checking(
    kernel: Any, site: Site, geometry: Geometry, wanted: tuple[Operand, ...] | None
) -> Any:
    """A forward kernel, or a backward one if gradients are `wanted`, that raises `Unavailable`
    once it is found wrong."""
    decodes = math.prod(map(geometry.size, site.rows)) <= _FEW_ROWS
    verdict = _verdict(site, (wanted, decodes), geometry.device)
    if not verdict.attempts_left and not verdict.failure:
        return kernel

    def compare(*args: Any) -> bool | None:
        if wanted is None:
            return _forward_agrees(site, geometry, *args)
        return _backward_agrees(kernel, site, geometry, wanted, *args)

    def run(*args: Any) -> Any:
        result = None if verdict.failure else kernel(*args)
        if verdict.attempts_left and not torch.cuda.is_current_stream_capturing():
            _judge(verdict, lambda: compare(*args), geometry.device)
        if verdict.failure:
            raise Unavailable(verdict.failure)
        return result

    run.uses_atomics = getattr(kernel, "uses_atomics", False)  # type: ignore[attr-defined]
    return run


def check_recurrence(inputs: recurrence.Sequences, mode: recurrence.Mode, out: Tensor) -> None:
    """After a launch. Raises `Unavailable` once its kernel is found wrong."""
    widths = tuple(x if x is None else x.shape[-1] for x in inputs)
    verdict = _verdict(mode, widths, out.device)
    if verdict.attempts_left and not torch.cuda.is_current_stream_capturing():
        _judge(verdict, lambda: _recurrence_agrees(inputs, mode, out), out.device)
    if verdict.failure:
        raise Unavailable(verdict.failure)


@lru_cache(maxsize=4096)
def _verdict(program: Site | recurrence.Mode, variant: Any, device: torch.device) -> _Verdict:
    source = text.dumps(program) if isinstance(program, Site) else program
    facts = source, variant, _setting(device), library.source_hash()
    entry = f"checked-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"
    return _Verdict(entry, 0 if cache.lookup(entry) else _ATTEMPTS)


def _setting(device: torch.device) -> str:
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    versions = f"torch {torch.__version__}, triton {sys.modules['triton'].__version__}"
    return f"{torch.cuda.get_device_name(device)} with {versions} and {toolkit}"


def _judge(verdict: _Verdict, compare: Callable[[], bool | None], device: torch.device) -> None:
    try:
        with torch.no_grad():
            agrees = compare()
    except torch.OutOfMemoryError:
        agrees = None
    verdict.attempts_left = max(verdict.attempts_left - 1, 0) if agrees is None else 0
    if agrees:
        cache.store(verdict.entry, b"")
    elif agrees is not None:
        verdict.failure = f"its kernel gave a wrong result on {_setting(device)}. Please report it"


def _sampled(site: Site, geometry: Geometry) -> Site:
    """The site on a few evenly spaced rows and batch entries. Results keep their places."""
    axes: dict[Expr, Expr] = {}
    steps: dict[Expr, int] = {}
    for one in (*site.batch, *site.rows[:1]):
        size = geometry.size(one)
        count = min(size, _ENTRIES if one in site.batch else _ROWS)
        axes[one], steps[one] = axis(one.value, count), max((size - 1) // max(count - 1, 1), 1)
    places = {one: axes[one] * steps[one] for one in axes}
    sample = site.map(lambda expr: substitute(expr, places))
    batch, rows = (tuple(axes.get(one, one) for one in side) for side in (site.batch, site.rows))
    queries = sample.query_count
    if queries is not None:
        queries = (queries + (steps[site.rows[0]] - 1)) // steps[site.rows[0]]
    return replace(sample, batch=batch, rows=rows, query_count=queries, invariant=False)


def _expected(site: Site, geometry: Geometry, tensors: Tensors, out: Tensor) -> list[Tensor]:
    """The result and any stats. Rows outside the sample hold NaN."""
    results = [torch.full_like(out, math.nan)]
    if site.stats is not None:
        shape = site.stats_shape(geometry.ints)
        results.append(out.new_full(shape, math.nan, dtype=torch.float32))
    stats = results[1] if site.stats is not None else None
    reference.attention(site, geometry)(tensors, None, results[0], stats)
    return results


def _forward_agrees(
    site: Site, geometry: Geometry, tensors: Tensors, summary: Any, out: Tensor, stats: Any
) -> bool | None:
    expected = _expected(_sampled(site, geometry), geometry, tensors, out)
    if out.numel() or stats is None:
        return _agree([out], expected[:1])
    # It weighs no values, so its stats are its result.
    return _agree([*stats[:2]], [*expected[1][:2]])  # a place may differ where scores nearly tie


def _backward_agrees(
    kernel: Any,
    site: Site,
    geometry: Geometry,
    wanted: tuple[Operand, ...],
    tensors: Tensors,
    summary: Tensor | None,
    seeds: Seeds,
) -> bool | None:
    """Every row adds to a key's gradient, so the kernel runs again with seeds in the sample alone.
    They are random, since a scaled loss may overflow and a real gradient may be zero."""
    if not seeds.out.isfinite().all():
        return None
    sample, generator = _sampled(site, geometry), torch.Generator(geometry.device).manual_seed(0)
    out, stats = _expected(sample, geometry, tensors, seeds.out)

    def noise(like: Tensor, expected: Tensor) -> Tensor:
        numbers = torch.empty_like(like).normal_(generator=generator)
        return numbers.masked_fill_(expected.isnan(), 0.0)

    d_stats = noise(seeds.d_stats, stats[1:]) / seeds.stats[1].abs().clamp(min=1.0)
    seeds = seeds._replace(d_out=noise(seeds.d_out, out), d_stats=d_stats)
    expected = reference.gradients(sample, geometry, wanted)(tensors, None, seeds)
    # A gradient may cancel to almost nothing, and leave the rounding of numbers of the seeds' size.
    return _agree(kernel(tensors, summary, seeds), expected, least_scale=0.1)


def _recurrence_agrees(
    inputs: recurrence.Sequences, mode: recurrence.Mode, out: Tensor
) -> bool | None:
    entries = slice(-_ENTRIES, None)
    sample = entries, slice(-_TOKENS, None) if mode.reverse else slice(_TOKENS)
    q, k, v, gate, state = inputs
    gate, state = (x if x is None else x[at] for x, at in ((gate, sample), (state, entries)))
    few = recurrence.Sequences(q[sample], k[sample], v[sample], gate, state)
    expected = recurrence.reference(few, mode._replace(snapshots=False))
    return _agree([out[sample]], [expected.out])


def _agree(
    found: Sequence[Tensor], expected: Sequence[Tensor], least_scale: float = 0.0
) -> bool | None:
    """Wherever the expected number is finite. None if there is nothing but zeros to compare."""
    errors, scales = [], []
    for ours, theirs in zip(found, expected):
        if theirs.numel():
            is_compared = theirs.isfinite()
            errors.append(float((ours - theirs).where(is_compared, 0.0).abs().max()))
            scales.append(float(theirs.where(is_compared, 0.0).abs().max()))
    if not any(scales):
        return None
    floor = max(0.1 * max(scales), least_scale)
    return all(error <= _LARGEST_ERROR * max(scale, floor) for error, scale in zip(errors, scales))
