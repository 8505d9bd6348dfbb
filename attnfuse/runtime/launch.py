"""Running a program on real tensors. A call's checks and kernel are found once per geometry."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from attnfuse.compat.dispatch import empty_on_cpu
from attnfuse.errors import ProgramError
from attnfuse.ir import text
from attnfuse.ir.expr import Operand
from attnfuse.ir.program import Program, Site, Summary, Update
from attnfuse.ir.transforms.dtypes import for_dtypes
from attnfuse.ir.transforms.scales import unscaled
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.kernels.geometry import Geometry, bind, contiguous
from attnfuse.kernels.lowering import Lowering, Seeds, Unavailable
from attnfuse.runtime import call_cache, coarse_summary, first_call, lowerings, masked_contents
from attnfuse.runtime.narrowing import narrowing

P = TypeVar("P", bound=Program)


@dataclass(frozen=True, slots=True)
class Prepared:
    """A program that has passed its checks for one geometry, and its kernel."""

    program: Any
    geometry: Geometry
    lowering: str
    kernel: Any
    shape: tuple[int, ...]  # of the result
    allocate: Callable[[], Tensor]  # the result
    summary_shape: tuple[int, ...] | None


class _Backward(NamedTuple):
    wanted: tuple[int, ...]
    deterministic: bool


def parse(source: str, expected: type[P]) -> P:
    program = text.loads(source)
    if not isinstance(program, expected):
        raise ProgramError(f"attnfuse: expected {expected.__name__}, not {type(program).__name__}")
    return program


def attention(
    source: str,
    tensors: Sequence[Tensor],
    ints: Sequence[int],
    summary: Tensor | None = None,
    kernel: str | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The result, and the stats if the site has them. `kernel` forces a lowering."""
    return attend(_plan(Site, source, tensors, ints, kernel), tensors, summary, out)


def attend(
    plan: Prepared,
    tensors: Sequence[Tensor],
    summary: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`attention` for a caller that has looked up the prepared call itself."""
    site, device = plan.program, plan.geometry.device
    if summary is not None:
        _require_summary(summary, plan)
    if out is None:
        out = plan.allocate()
    else:
        _require(out, "out", plan.shape, site.result_dtype, device)
    stats = None
    if site.stats is not None:
        stats = torch.empty(
            site.stats_shape(plan.geometry.ints), dtype=torch.float32, device=device
        )
        if site.query_count is not None:
            stats[0], stats[1] = -math.inf, 0.0
    plan.kernel(tensors, summary, out, stats)
    return out, stats


def summarize(
    source: str, tensors: Sequence[Tensor], ints: Sequence[int], kernel: str | None = None
) -> Tensor:
    plan = _plan(Summary, source, tensors, ints, kernel)
    result = plan.allocate()
    plan.kernel(tensors, result)
    return result


def update(
    source: str,
    caches: Sequence[Tensor],
    tensors: Sequence[Tensor],
    ints: Sequence[int],
    kernel: str | None = None,
) -> None:
    operands = update_operands(caches, tensors)
    plan = _plan(Update, source, operands, ints, kernel)
    if len(caches) != len(plan.program.targets):
        raise ProgramError(f"attnfuse: the update writes {len(plan.program.targets)} caches")
    plan.kernel(operands)


def update_operands(caches: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    """A source that overlaps a cache is copied, as it must be read before the cache changes."""
    written = [cache.untyped_storage().data_ptr() for cache in caches]
    return [
        *caches,
        *[t.clone() if t.untyped_storage().data_ptr() in written else t for t in sources],
    ]


def gradients(
    source: str,
    tensors: Sequence[Tensor],
    ints: Sequence[int],
    summary: Tensor | None,
    out: Tensor,
    stats: Tensor,
    d_out: Tensor,
    d_stats: Tensor,
    wanted: Sequence[int],
    kernel: str | None = None,
    deterministic: bool = False,
) -> list[Tensor]:
    """The gradients of the operands at the positions `wanted`. `d_stats` is that of stats[1:]."""
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    plan = _plan(Site, source, tensors, ints, kernel, _Backward(tuple(wanted), deterministic))
    site, device = plan.program, plan.geometry.device
    d_out = d_out.to(site.dtype) if site.unrounded else d_out  # exact: it comes through a cast
    seeds = Seeds(out.contiguous(), stats.contiguous(), d_out.contiguous(), d_stats.contiguous())
    count, *rows = site.stats_shape(ints)
    _require(seeds.out, "the result", plan.shape, site.result_dtype, device)
    _require(seeds.d_out, "the result's gradient", plan.shape, site.dtype, device)
    _require(seeds.stats, "the stats", [count, *rows], torch.float32, device)
    _require(seeds.d_stats, "the stats' gradient", [count - 1, *rows], torch.float32, device)
    if summary is not None:
        _require_summary(summary, plan)
    return plan.kernel(tensors, summary, seeds)


def _require_summary(summary: Tensor, plan: Prepared) -> None:
    shape = plan.summary_shape
    if shape is not None and summary.ndim == 1:  # flat, and perhaps padded
        shape = (max(math.prod(shape), summary.shape[0]),)
    _require(summary, "the summary", shape, torch.uint8, plan.geometry.device)


def _require(
    tensor: Tensor, name: str, shape: Sequence[int] | None, dtype: torch.dtype, device: torch.device
) -> None:
    fits = shape is not None and tensor.shape == tuple(shape) and tensor.is_contiguous()
    if not fits or tensor.dtype != dtype or tensor.device != device:
        raise ProgramError(f"attnfuse: {name} must be contiguous {dtype} {shape} on {device}")


def _plan(
    kind: type[Program],
    source: str,
    tensors: Sequence[Tensor],
    ints: Sequence[int],
    kernel: str | None,
    backward: _Backward | None = None,
) -> Prepared:
    kernel = kernel or lowerings.forced()
    entry = call_cache.entry(
        kind.__name__, source, kernel, backward, *ints, *call_cache.layouts(tensors)
    )
    if entry.prepared is None:
        entry.prepared = prepare_text(kind, source, tensors, ints, kernel, backward)
    return entry.prepared


def prepare_text(
    kind: type[Program],
    source: str,
    tensors: Sequence[Tensor],
    ints: Sequence[int],
    kernel: str | None,
    backward: _Backward | None = None,
) -> Prepared:
    program = for_dtypes(parse(source, kind), [t.dtype for t in tensors])
    return prepare(program, bind(program, tensors, ints), kernel, backward)


def prepare(
    program: Program, geometry: Geometry, kernel: str | None, backward: _Backward | None = None
) -> Prepared:
    ints, summary_shape = geometry.ints, None
    shape: tuple[int, ...] = ()
    if isinstance(program, Site):
        program = unscaled(program)
        summary = visibility(program).summary
        shape = tuple(program.out.sizes(ints))
        summary_shape = None if summary is None else tuple(summary.shape(ints))
    elif isinstance(program, Summary):
        shape = tuple(program.shape(ints))
    make = partial(_checked_kernel, program, geometry, backward)
    deterministic = backward is not None and backward.deterministic
    name, run = lowerings.prepare(program, geometry.device, kernel, make, deterministic)
    if isinstance(program, Site):
        another = partial(_kernel, backward=backward, lowering=lowerings.lowering(name))
        run = run if name == "reference" else narrowing(program, geometry, run, another)
        if program.ignores_masked:
            ignoring = masked_contents.forward if backward is None else masked_contents.backward
            run = ignoring(program, run, partial(another, geometry=geometry))
    elif isinstance(program, Summary) and name != "reference":
        run = coarse_summary.from_bounds(program, geometry, run)
    allocate = _allocator(program, shape, geometry.device)
    return Prepared(program, geometry, name, run, shape, allocate, summary_shape)


def require_kernel(program: Program, geometry: Geometry) -> None:
    """Build the program's kernel ahead of its first call. Raises Unavailable if that fails."""
    if not lowerings.serves(geometry.device):
        raise Unavailable(f"there are no kernels for {geometry.device.type} tensors")
    lowering = lowerings.lowering(lowerings.choose(geometry.device, lowerings.forced()))
    _kernel(unscaled(program) if isinstance(program, Site) else program, geometry, None, lowering)


def _checked_kernel(
    program: Program, geometry: Geometry, backward: _Backward | None, lowering: Lowering
) -> Any:
    kernel = _kernel(program, geometry, backward, lowering)
    if not isinstance(program, Site) or not first_call.applies_to(geometry.device):
        return kernel
    if lowering is lowerings.lowering("reference"):
        return kernel
    wanted = None if backward is None else _differentiable(program, backward.wanted)
    return first_call.checking(kernel, program, geometry, wanted)


def _kernel(
    program: Program, geometry: Geometry, backward: _Backward | None, lowering: Lowering
) -> Any:
    if isinstance(program, Summary):
        return lowering.summary(program, geometry)
    if isinstance(program, Update):
        return lowering.update(program, geometry)
    assert isinstance(program, Site)
    if backward is None:
        return lowering.attention(program, geometry)
    return lowering.gradients(program, geometry, _differentiable(program, backward.wanted))


def _allocator(
    program: Program, shape: tuple[int, ...], device: torch.device
) -> Callable[[], Tensor]:
    dtype = program.result_dtype if isinstance(program, Site) else torch.uint8
    if isinstance(program, Site) and program.query_count is not None:
        # Rows that belong to no sequence are not written.
        return partial(torch.zeros, shape, dtype=dtype, device=device)
    if device.type == "cpu" and 0 not in shape:
        return partial(empty_on_cpu, shape, contiguous(shape), dtype)
    return partial(torch.empty, shape, dtype=dtype, device=device)


def _differentiable(site: Site, wanted: tuple[int, ...]) -> tuple[Operand, ...]:
    floats = [n for n, operand in enumerate(site.operands) if operand.dtype.is_floating_point]
    if site.stats is None or not set(wanted) <= set(floats) or len(set(wanted)) != len(wanted):
        raise ProgramError("attnfuse: gradients need stats, and distinct floating-point operands")
    return tuple(site.operands[n] for n in wanted)
