"""Which kernel runs a recognised site: ours, PyTorch's, or the user's own call as it stands."""

import math
from collections.abc import Callable

import torch

from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import FLOAT_DTYPES, Site
from attnfuse.ir.traversal import find, walk
from attnfuse.ir.work import Work, kind_of_work
from attnfuse.passes.capture import flex
from attnfuse.passes.indexing.sizes import tidy
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.rows import bare
from attnfuse.passes.recognise.sites import Placement, SiteBuilder
from attnfuse.passes.recognise.weights import KernelWork
from attnfuse.passes.rewrite import sdpa

# (device, dtype, the kind of work) -> whether our kernel is preferred, and why
Choose = Callable[[torch.device, torch.dtype, Work], tuple[bool, str]]

_ONLY_OURS = "PyTorch's kernel cannot express it as it stands"


def chosen(choose: Choose, builder: SiteBuilder, result: Expr, resolved: Expr) -> Placement:
    output, node = bare(resolved), builder.candidate.product.owner
    is_one = output.op == Op.OUTPUT and output.value.name == "out"
    is_one = is_one and not builder.launcher.by_a_state(output.value.work)
    if is_one and builder.root.dtype in FLOAT_DTYPES:
        choice = _of_one_kernel(choose, builder, output.value.work)
    else:
        flat = builder.operands.tabulate(builder.launcher.loaded(resolved), builder.axes)
        choice = Placement(builder.shaped(flat, direct=False), True, _ONLY_OURS)
    return _of_flex_attention(choose, builder, result, choice) if flex.is_call(node) else choice


def _of_one_kernel(choose: Choose, builder: SiteBuilder, work: KernelWork) -> Placement:
    launcher, operands, node = builder.launcher, builder.operands, builder.candidate.product.owner
    site = launcher.site(work, builder.axes, builder.root.dtype, {"out"})
    call = launcher.call(work, site)
    is_ours, why = choose(builder.root.device, site.dtype, _kind_of_work(builder, site))
    is_usual = site.is_plain_softmax and len(site.products) == len(launcher.calls) == 1
    is_usual &= site.key is builder.reader.key
    is_usual &= not (
        builder.context.statistics_of(builder.candidate) or node in operands.trace.transforms
    )
    if is_usual and not is_ours and node is not None:
        is_fused = sdpa.is_already_fused(site, operands, node)
        repeats_heads = launcher.group != 1 and not node.kwargs.get("enable_gqa")
        may_rewrite = repeats_heads or not is_fused
        flat = sdpa.as_sdpa(site, operands, builder.axes, is_fused) if may_rewrite else None
        if is_fused or flat is not None:
            return Placement(flat and builder.shaped(flat, direct=False), False, why)
    value = builder.shaped(launcher.launch(work, site, call)[0], direct=True)
    return Placement(value, True, why if is_usual and is_ours else _ONLY_OURS)


def _kind_of_work(builder: SiteBuilder, site: Site) -> Work:
    extents, sizes = builder.space.extents, builder.space.sizes
    rows = tidy(math.prod(extents[axis] for axis in site.rows))
    conditions = (node.args[0] for node in find(Op.WHERE, site.score))
    return kind_of_work(
        trains=builder.reader.needs_grad,
        queries=sizes.symint(sizes.quotient(rows, builder.launcher.group) or rows),
        keys=sizes.symint(extents[site.key]),
        value_size=sizes.symint(extents[site.feature]),
        masks_rows=not set(site.rows).isdisjoint(walk(*conditions)),
    )


def _of_flex_attention(
    choose: Choose, builder: SiteBuilder, result: Expr, fused: Placement
) -> Placement:
    """The call is replaced by `fused`, or stays with Inductor."""
    is_taken, why = choose(builder.root.device, builder.root.dtype, "flex")
    is_beyond_inductor = flex.is_beyond_inductor(builder.candidate.product.owner)
    if not (is_taken or is_beyond_inductor):
        return Placement(None, False, why)
    unread = _step_built_for_every_pair(builder, result)
    if unread is not None and not is_beyond_inductor:
        raise unread
    why = why if is_taken else "Inductor cannot compile this call for a CPU"
    return fused._replace(why=why if fused.is_ours else fused.why, unread_step=unread)


def _step_built_for_every_pair(builder: SiteBuilder, result: Expr) -> Decline | None:
    """Of a `score_mod` or `mask_mod`. Inductor never builds one, so the call is left to it."""
    reader = builder.reader
    for node in find(Op.LOAD, result):
        maker = builder.operands.values[node.value].root.op
        is_of_pairs = reader.key in node.args and not reader.rows.isdisjoint(node.axes)
        if is_of_pairs and maker is not None and flex.is_call(maker.owner):
            return Decline(Reason.FLEX_STEP, maker.name)
    return None
