"""`torch.ops.attnfuse`: the traceable face of the kernels.

Each op takes a program as text (see `attnfuse.ir.text`), its tensors and its ints.
"""

import math
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat import transforms
from attnfuse.compat.autograd import below_autograd, has_tangent, in_forward_mode
from attnfuse.compat.dispatch import assert_on_device
from attnfuse.errors import IndexOutOfRange, ProgramError
from attnfuse.ir.program import Site, Summary, Update
from attnfuse.runtime import launch, lowerings
from attnfuse.runtime.autograd import define_derivatives
from attnfuse.runtime.library import define, library
from attnfuse.runtime.site_rules import SiteCall, text_with_stats

_CALL = "str program, Tensor[] tensors, SymInt[] ints"
_SITE = f"{_CALL}, Tensor? summary"
# PyTorch guards on whether each size is 1, so a graph would compile again at a second tile of keys.
# A compiled graph's summary is therefore flat, and padded by this many bytes.
_SPARE = 2


def _attention(
    program: str, tensors: list[Tensor], ints: list[int], summary: Tensor | None
) -> Tensor:
    return launch.attention(program, tensors, ints, summary)[0]


def _fake_attention(
    program: str, tensors: list[Tensor], ints: list[int], summary: Tensor | None
) -> Tensor:
    site = launch.parse(program, Site)
    lowerings.keep_reference_out_of_graphs(tensors[0].device)
    return tensors[0].new_empty(site.out.sizes(ints), dtype=site.result_dtype)


def _with_stats(
    program: str, tensors: list[Tensor], ints: list[int], summary: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    _stats_shape(program, ints)
    return launch.attention(program, tensors, ints, summary)


def _fake_with_stats(
    program: str, tensors: list[Tensor], ints: list[int], summary: Tensor | None
) -> tuple[Tensor, Tensor]:
    stats = tensors[0].new_empty(_stats_shape(program, ints), dtype=torch.float32)
    return _fake_attention(program, tensors, ints, summary), stats


def _stats_shape(program: str, ints: list[int]) -> list[int]:
    site = launch.parse(program, Site)
    if site.stats is None:
        raise ProgramError("attnfuse: the program does not say how to lay out its stats")
    return site.stats_shape(ints)


def _summary(program: str, tensors: list[Tensor], ints: list[int], flat: bool = False) -> Tensor:
    entries = launch.summarize(program, tensors, ints)
    return torch.constant_pad_nd(entries.view(-1), (0, _SPARE)) if flat else entries


def _fake_summary(
    program: str, tensors: list[Tensor], ints: list[int], flat: bool = False
) -> Tensor:
    shape = launch.parse(program, Summary).shape(ints)
    lowerings.keep_reference_out_of_graphs(tensors[0].device)
    return tensors[0].new_empty([math.prod(shape) + _SPARE] if flat else shape, dtype=torch.uint8)


def _fake_update(
    program: str, caches: list[Tensor], tensors: list[Tensor], ints: list[int]
) -> None:
    launch.parse(program, Update)
    lowerings.keep_reference_out_of_graphs(caches[0].device)


def _checked_index(index: Tensor, size: int, name: str) -> Tensor:
    outside = (index < 0) | (index >= size)
    problem = f"{name and 'in ' + name + ' '}is out of range for size {size}"
    if index.device.type != "cpu":
        assert_on_device(~outside.any(), f"attnfuse: an index {problem}")
    elif outside.any():
        raise IndexOutOfRange(f"attnfuse: index {index[outside][0]} {problem}")
    return index.clamp(0, size - 1).contiguous()


def _empty_like(source: Tensor) -> Tensor:
    """An expanded mask stays as small as it was."""
    return torch.empty_like(_unexpanded(source)).expand(source.shape).detach()


def _snapshot(source: Tensor) -> Tensor:
    return _unexpanded(source).clone().expand(source.shape).detach()


def _unexpanded(x: Tensor) -> Tensor:
    for dim, step in enumerate(x.stride()):
        x = x.narrow(dim, 0, 1) if isinstance(step, int) and step == 0 and x.shape[dim] > 1 else x
    return x


# For indices that PyTorch's own operators go on to use: Inductor would check them mid-write,
# and wrap a negative one.
checked_index = define(
    "checked_index(Tensor index, SymInt size, str name) -> Tensor",
    _checked_index,
    lambda index, size, name: index.new_empty(index.shape),
)
snapshot = define("snapshot(Tensor source) -> Tensor", _snapshot, _empty_like)
attention = define(f"attention({_SITE}) -> Tensor", _attention, _fake_attention)
attention_with_stats = define(
    f"attention_with_stats({_SITE}) -> (Tensor, Tensor)",
    _with_stats,
    _fake_with_stats,
)
mask_summary = define(f"mask_summary({_CALL}, bool flat=False) -> Tensor", _summary, _fake_summary)
kv_update = define(
    "kv_update(str program, Tensor(a!)[] caches, Tensor[] tensors, SymInt[] ints) -> ()",
    launch.update,
    _fake_update,
)
site_gradients = define_derivatives(
    "site_gradients",
    attention,
    attention_with_stats,
    _SITE,
    launch.gradients,
    lambda program, tensors, ints, summary: SiteCall(text_with_stats(program), ints),
)


class _Snapshot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        with below_autograd():
            return snapshot(source)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def _snapshot_with_autograd(source: Tensor) -> Tensor:
    if in_forward_mode() and has_tangent(source):
        return source.clone()
    return _Snapshot.apply(source)


library.impl(snapshot, _snapshot_with_autograd, "Autograd")
transforms.add_rule(library, snapshot, Tensor.clone)
# Under a transform, a site does without its summary.
transforms.add_rule(library, mask_summary, lambda *args: torch.empty(0, dtype=torch.uint8))
