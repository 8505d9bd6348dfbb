"""The derivatives of an attention op, of any order and in either mode, and its `vmap`.

Backward has a kernel of its own. Tangents are further sites (`site_rules.py`), and a second
derivative is the backward of those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from attnfuse.compat import autograd, transforms
from attnfuse.runtime import site_rules
from attnfuse.runtime.library import define, library
from attnfuse.runtime.site_rules import SiteCall

_SEEDS = "Tensor out, Tensor stats, Tensor d_out, Tensor d_stats, int[] wanted"


@dataclass(frozen=True)
class AttentionOp:
    """Its arguments are a list of tensors at position `at`, plain values, and perhaps a summary."""

    forward: Any
    gradients: Any
    at: int
    as_site: Callable[..., SiteCall]  # from its arguments


@dataclass(frozen=True)
class _Call:
    op: AttentionOp
    args: tuple[Any, ...]  # with None for the tensors
    wanted: tuple[int, ...] = ()

    def given(self, summary: Tensor | None, tensors: Sequence[Tensor]) -> list[Any]:
        args = list(self.args)
        args[self.op.at] = list(tensors)
        return args if summary is None else [*args[:-1], summary]

    def as_site(self, tensors: Sequence[Tensor]) -> SiteCall:
        return self.op.as_site(*self.given(None, tensors))

    def vmapped(self, size: int, tensors: Sequence[Tensor], dims: Sequence[Any]) -> Any:
        samples = [x if dim is None else x.select(dim, 0) for x, dim in zip(tensors, dims)]
        return site_rules.vmapped(self.as_site(samples), tensors, dims, size)


def _parted(op: AttentionOp, args: Sequence[Any]) -> tuple[_Call, Tensor | None]:
    plain = (None if n == op.at or isinstance(x, Tensor) else x for n, x in enumerate(args))
    has_summary = isinstance(args[-1], Tensor) and not transforms.is_active()
    return _Call(op, tuple(plain)), args[-1] if has_summary else None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, summary: Tensor | None, *tensors: Tensor) -> Any:
        with autograd.below_autograd():
            return call.op.forward(*call.given(summary, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, *saved = inputs
        ctx.save_for_backward(*saved, *output)
        ctx.save_for_forward(*saved[1:], *output)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_stats: Tensor) -> Any:
        """The top counts as a constant: see `ir/reductions.py`."""
        summary, *tensors, out, stats = ctx.saved_tensors
        wanted = [n for n, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        seeds = out.detach(), stats.detach(), d_out, d_stats[1:], wanted
        found = dict(zip(wanted, ctx.call.op.gradients(*ctx.call.given(summary, tensors), *seeds)))
        return None, None, *map(found.get, range(len(tensors)))

    @staticmethod
    @autograd.with_outer_tangents()
    def jvp(ctx: Any, _: None, __: None, *given: Tensor | None) -> Any:
        *tensors, out, stats = _primals(ctx)
        given = tuple(t if x.is_floating_point() else None for x, t in zip(tensors, given))
        return site_rules.tangents_of(ctx.call.as_site(tensors), tensors, out, stats, given)

    @staticmethod
    def vmap(info: Any, dims: Any, call: _Call, summary: None, *tensors: Tensor) -> Any:
        site, moved = call.vmapped(info.batch_size, tensors, dims[2:])
        return site(moved), (0, 1)


class _Gradients(torch.autograd.Function):
    """It counts as a function of the tensors, `d_out` and `d_stats`. The result and the stats only
    save it work."""

    @staticmethod
    def forward(call: _Call, summary: Tensor | None, *given: Tensor) -> Any:
        with autograd.below_autograd():
            args = call.given(summary, given[:-4])
            return tuple(call.op.gradients(*args, *given[-4:], list(call.wanted)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, _, *saved = inputs
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        *tensors, _, _, d_out, d_stats = ctx.saved_tensors
        directions = dict(zip(ctx.call.wanted, cotangents))
        wanted = [n for n in range(len(tensors)) if ctx.needs_input_grad[2 + n]]
        found, of_seeds = _curvature(ctx.call, tensors, directions, wanted, (d_out, d_stats))
        return None, None, *map(found.get, range(len(tensors))), None, None, *of_seeds

    @staticmethod
    @autograd.with_outer_tangents()
    def jvp(ctx: Any, _: None, __: None, *given: Any) -> Any:
        """Second derivatives are symmetric, so this is backward's product again."""
        call, (*tensors, out, stats, d_out, d_stats) = ctx.call, _primals(ctx)
        directions = {n: t for n, (x, t) in enumerate(zip(tensors, given)) if x.is_floating_point()}
        found = _curvature(call, tensors, directions, call.wanted, (d_out, d_stats))[0]
        args = *call.given(None, tensors), out, stats, *given[-2:], list(call.wanted)
        return tuple(found[n] + x for n, x in zip(call.wanted, call.op.gradients(*args)))

    @staticmethod
    def vmap(info: Any, dims: Any, call: _Call, summary: None, *given: Tensor) -> Any:
        """Each sample has gradients of its own, even of a tensor that they share."""
        tensors, own, size = list(given[:-4]), list(dims[2:-4]), info.batch_size
        for n in call.wanted:
            tensors[n], own[n] = _with_samples(tensors[n], own[n], size, 0), 0
        site, moved = call.vmapped(size, tensors, own)
        seeds = map(_with_samples, given[-4:], dims[-4:], [size] * 4, (0, 1, 0, 1))
        args = site.program, moved, site.ints, None, *seeds, list(call.wanted)
        return tuple(torch.ops.attnfuse.site_gradients(*args)), (0,) * len(call.wanted)


def _primals(ctx: Any) -> list[Tensor]:
    return [unpack_dual(x, level=0).primal for x in ctx.saved_tensors]


def _with_samples(x: Tensor, dim: int | None, size: int, to: int) -> Tensor:
    return x.expand(size, *x.shape).movedim(0, to) if dim is None else x.movedim(dim, to)


def _curvature(
    call: _Call,
    tensors: list[Tensor],
    directions: dict[int, Tensor],
    wanted: Sequence[int],
    seeds: tuple[Tensor, Tensor],
) -> tuple[dict[int, Tensor], tuple[Tensor, Tensor]]:
    """The gradients of seeds . tangents for the wanted tensors, and the tangents."""
    site = call.as_site(tensors)

    def tangents(*varied: Tensor) -> tuple[Tensor, Tensor]:
        given = [*(dict(enumerate(tensors)) | dict(zip(wanted, varied))).values()]
        along = [directions.get(n) for n in range(len(given))]
        d_out, d_stats = site_rules.tangents_of(site, given, *site(given), along)
        return d_out.to(seeds[0].dtype), d_stats[1:]

    if not wanted:
        return {}, tangents()
    found, pull_back = torch.func.vjp(tangents, *(tensors[n] for n in wanted))[:2]
    return dict(zip(wanted, pull_back(seeds))), found


def define_derivatives(
    name: str,
    plain: Any,
    forward: Any,
    schema: str,
    run: Callable[..., list[Tensor]],
    as_site: Callable[..., SiteCall],
) -> Any:
    """`forward` gives the result and the stats, and `plain` the result alone. This defines the op
    `name(*their arguments, *_SEEDS)`, which gives the gradients of the tensors at `wanted`."""
    at = [argument.split()[-1] for argument in schema.split(", ")].index("tensors")

    def fake(*args: Any) -> list[Tensor]:
        return [args[at][n].new_empty(args[at][n].shape) for n in args[-1]]

    op = AttentionOp(
        forward, define(f"{name}({schema}, {_SEEDS}) -> Tensor[]", run, fake), at, as_site
    )

    def attend(*args: Any) -> Any:
        return _Attention.apply(*_parted(op, args), *args[at])

    def differentiate(*args: Any) -> Any:
        *given, out, stats, d_out, d_stats, wanted = args
        tensors = *given[at], out, stats, d_out, d_stats
        call, summary = _parted(op, given)
        return list(_Gradients.apply(replace(call, wanted=tuple(wanted)), summary, *tensors))

    for each, rule in ((forward, attend), (op.gradients, differentiate)):
        library.impl(each, rule, "Autograd")
        transforms.add_rule(library, each, rule)
    each_sample = transforms.for_each_sample(op.gradients)
    library.impl(op.gradients, each_sample, transforms.BATCHED_GRADIENTS)
    transforms.add_rule(library, plain, lambda *args: as_site(*args)(args[at])[0])
    return op.gradients
