"""Running an attention call, and the ops that carry one through a compiled graph."""

import math
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat.autograd import in_forward_mode
from attnfuse.errors import IndexOutOfRange
from attnfuse.ir.program import Site
from attnfuse.runtime import call_cache, launch, library, lowerings, ops
from attnfuse.runtime.autograd import define_derivatives
from attnfuse.runtime.site_rules import SiteCall
from attnfuse.serving import fp8
from attnfuse.serving.checks import expect, invalid, refuse_tangents
from attnfuse.serving.invariance import is_batch_invariant
from attnfuse.serving.ops.calls import SCHEMA, Settings, Tensors, name_of
from attnfuse.serving.ops.contents import check_contents
from attnfuse.serving.ops.shapes import Extents, measure
from attnfuse.serving.ops.sites import attention_program

_LEAST_KEYS = 64


def _rounded_up(max_k: int) -> int:
    """To a power of two, so that a growing cache does not need a new prepared call at each step."""
    return max_k if max_k < 0 else max(_LEAST_KEYS, 1 << (max_k - 1).bit_length())


def program_for(
    tensors: Tensors, max_q: int, max_k: int, settings: Settings, with_stats: bool = False
) -> tuple[str, Extents]:
    """The program and its ints. Everything but the tensors' contents is checked here."""
    max_k, invariant = _rounded_up(max_k), settings.invariant or is_batch_invariant()
    shapes = [(t.shape, t.dtype, t.device) for t in tensors.values()]
    options = max_q, max_k, settings, with_stats, invariant
    entry = call_cache.entry("ragged program", options, *tensors, *shapes)
    if entry.prepared is None:
        form, sizes = measure(tensors, max_q, max_k, settings)
        program = attention_program(form, settings._replace(invariant=invariant), with_stats)
        entry.prepared = program, sizes
    return entry.prepared


def prepared(
    tensors: Tensors,
    max_q: int,
    max_k: int,
    settings: Settings,
    with_stats: bool,
    kernel: str | None,  # the lowering that is forced
) -> launch.Prepared:
    """The call's kernel, by one look-up. An fp8 cache must have its fp8 dtype."""
    options = max_q, _rounded_up(max_k), settings, with_stats, is_batch_invariant(), kernel
    entry = call_cache.entry("ragged", options, *tensors, *call_cache.layouts(tensors.values()))
    if entry.prepared is None:
        program, sizes = program_for(tensors, max_q, max_k, settings, with_stats)
        entry.prepared = launch.prepare_text(Site, program, [*tensors.values()], sizes, kernel)
    return entry.prepared


def run(
    tensors: Tensors,
    max_q: int,
    max_k: int,
    settings: Settings,
    with_stats: bool = False,
    kernel: str | None = None,
) -> tuple[Tensor, Any]:
    """The result, and its stats if they are wanted, for real tensors."""
    if in_forward_mode():  # tracing does not see tangents
        refuse_tangents(**tensors)
    if settings.kv_cache_dtype != "auto":
        tensors = tensors | {n: fp8.typed(tensors[n], settings.kv_cache_dtype) for n in "kv"}
    try:
        call = prepared(tensors, max_q, max_k, settings, with_stats, kernel or lowerings.forced())
        return launch.attend(call, list(tensors.values()))
    except IndexOutOfRange:
        sizes = program_for(tensors, max_q, max_k, settings, with_stats)[1]
        check_contents(tensors, sizes, settings.caller)  # for a better message
        raise


def attend(tensors: Tensors, max_q: int, max_k: int, settings: Settings) -> Tensor:
    """The traceable form of `run`."""
    is_learnt = _needs_gradients(tensors) or in_forward_mode()
    operator = ragged_attention_with_stats if is_learnt else ragged_attention
    found = operator(list(tensors.values()), " ".join(tensors), max_q, max_k, *settings)
    return found if isinstance(found, Tensor) else _safe_to_edit(found[0])


def attend_with_lse(
    tensors: Tensors, max_q: int, max_k: int, settings: Settings
) -> tuple[Tensor, Tensor]:
    call = list(tensors.values()), " ".join(tensors), max_q, max_k, *settings
    out, stats = ragged_attention_with_stats(*call)
    return _safe_to_edit(out), log_sum_exp(stats)


def _safe_to_edit(out: Tensor) -> Tensor:
    """Backward reads the result. Eager raises if it has been edited, but compiled code may hand
    out a view or a dropped copy of it, whose edits autograd does not see."""
    return ops.snapshot(out) if out.requires_grad and torch.compiler.is_compiling() else out


def log_sum_exp(stats: Tensor) -> Tensor:
    """[heads, tokens]. The maximum of a row with no key is -inf already."""
    top, total = stats[0], stats[1]
    return (top + torch.where(top == -math.inf, 1.0, total).log()).T.contiguous()


def _needs_gradients(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and any([t.requires_grad for t in tensors.values()])  # noqa: C419


def unpack(
    tensors: list[Tensor], roles: str, max_q: int, max_k: int, *settings: Any
) -> tuple[Tensors, int, int, Settings]:
    """A call, from the arguments of an op."""
    return dict(zip(roles.split(), tensors)), max_q, max_k, Settings(*settings)


def check_devices(tensors: Tensors, caller: str) -> None:
    """For fakes, which also run whenever one of an op's tensors is on the meta device."""
    for role, tensor in tensors.items():
        expect(name_of(role, caller), tensor, device=tensors["q"].device)


def _fake(*call: Any) -> Tensor:
    tensors, _, _, settings = unpack(*call)
    check_devices(tensors, settings.caller)
    lowerings.keep_reference_out_of_graphs(tensors["q"].device)
    size = tensors["v"].shape[2 if tensors["k"].ndim == 5 else -1]
    return tensors["q"].new_empty((*tensors["q"].shape[:2], size), dtype=settings.dtype)


def _fake_with_stats(*call: Any) -> tuple[Tensor, Tensor]:
    out = _fake(*call)
    return out, out.new_empty((2, *out.shape[:2]), dtype=torch.float32)


def _as_site(*call: Any) -> SiteCall:
    tensors, max_q, max_k, settings = unpack(*call)
    if tensors["k"].ndim > 3 or settings.kv_cache_dtype != "auto":
        raise NotImplementedError(
            f"attnfuse: {name_of('k', settings.caller)} is a cache: attention on it has no "
            "tangent, and cannot run under torch.func"
        )
    program, sizes = program_for(tensors, max_q, max_k, settings, with_stats=True)
    return SiteCall(program, list(sizes))


def _gradients(*args: Any) -> list[Tensor]:
    *call, out, stats, d_out, d_stats, wanted = args
    tensors, max_q, max_k, settings = unpack(*call)
    if tensors["k"].ndim > 3:
        raise invalid(name_of("k", settings.caller), "is a cache: attention on it has no gradient")
    program, sizes = program_for(tensors, max_q, max_k, settings, with_stats=True)
    # An element of q, k or v has one addend. Only a GPU's sums into the others have no set order.
    shared = any(list(tensors)[n] not in ("q", "k", "v") for n in wanted)
    seeds, in_order = (out, stats, d_out, d_stats, wanted), settings.deterministic and shared
    return launch.gradients(program, call[0], sizes, None, *seeds, deterministic=in_order)


ragged_attention = library.define(
    f"ragged_attention({SCHEMA}) -> Tensor", lambda *call: run(*unpack(*call))[0], _fake
)
ragged_attention_with_stats = library.define(
    f"ragged_attention_with_stats({SCHEMA}) -> (Tensor, Tensor)",
    lambda *call: run(*unpack(*call), with_stats=True),
    _fake_with_stats,
)
ragged_gradients = define_derivatives(
    "ragged_gradients", ragged_attention, ragged_attention_with_stats, SCHEMA, _gradients, _as_site
)
