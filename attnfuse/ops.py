"""`torch.ops.attnfuse`: the traceable face of the kernels.

Each op takes a program as text (see `attnfuse.ir.text`), its tensors and its ints. They are plain
`Library` ops, which cost a third of a `custom_op` to call, and only the one that returns stats
pays for autograd.
"""

import functools
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnfuse import launch
from attnfuse.errors import IndexOutOfRange, ProgramError
from attnfuse.ir.program import Site, Summary, Update
from attnfuse.torch_internals import arguments, assert_on_device
from attnfuse.torch_internals.inductor import add_direct_call, teach_inductor

library = torch.library.Library("attnfuse", "FRAGMENT")
_CALL = "str program, Tensor[] tensors, SymInt[] ints"
# PyTorch guards on whether each size is 1, so a graph would compile again at a second tile of keys.
# A compiled graph's summary is therefore flat, and has bytes to spare.
_SPARE = 2


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: Any) -> Any:
    name = schema.partition("(")[0]
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *tags))
    op = getattr(torch.ops.attnfuse, name).default
    library.impl(name, _moving_versions(op, run), "CompositeExplicitAutograd")
    if "=" not in schema:  # the dispatcher fills in defaults
        add_direct_call(op, run)

    def traced(*args: Any, **kwargs: Any) -> Any:
        teach_inductor(op)  # whichever backend is compiling
        return fake(*args, **kwargs)

    torch.library.register_fake(op, traced, lib=library)
    return op


def _moving_versions(op: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd learns of a write by the tensor's version, which a kernel does not touch."""
    written = [n for n, (_, _, writes) in enumerate(arguments(op, (), {})) if writes]

    def write(*args: Any) -> Any:
        result = run(*args)
        for target in (args[n] for n in written if n < len(args) and args[n] is not None):
            torch.autograd.graph.increment_version(target)
        return result

    return write if written else run


@functools.cache
def source_hash() -> str:
    """For Inductor's cache key, which would not notice a changed schema, fake or backward."""
    package = Path(__file__).parent
    folders = ("ir", "serving", "torch_internals")
    files = [Path(__file__), *(file for name in folders for file in package.glob(f"{name}/*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()


def _attention(
    program: str, tensors: list[Tensor], ints: list[int], summary: Tensor | None
) -> Tensor:
    return launch.attention(program, tensors, ints, summary)[0]


def _fake_attention(
    program: str, tensors: list[Tensor], ints: list[int], summary: Tensor | None
) -> Tensor:
    site = launch.parse(program, Site)
    return tensors[0].new_empty(site.out.sizes(ints), dtype=site.dtype)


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
    stats = launch.parse(program, Site).stats
    if stats is None:
        raise ProgramError("attnfuse: the program does not say how to lay out its stats")
    return [2, *stats.sizes(ints)]


def _summary(program: str, tensors: list[Tensor], ints: list[int], flat: bool = False) -> Tensor:
    entries = launch.summarize(program, tensors, ints)
    return torch.constant_pad_nd(entries.view(-1), (0, _SPARE)) if flat else entries


def _fake_summary(
    program: str, tensors: list[Tensor], ints: list[int], flat: bool = False
) -> Tensor:
    shape = launch.parse(program, Summary).shape(ints)
    return tensors[0].new_empty([math.prod(shape) + _SPARE] if flat else shape, dtype=torch.uint8)


def _fake_update(
    program: str, caches: list[Tensor], tensors: list[Tensor], ints: list[int]
) -> None:
    launch.parse(program, Update)


def _fake_gradients(program: str, tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    return [tensors[n].new_empty(tensors[n].shape) for n in rest[-1]]


def _checked_index(index: Tensor, size: int) -> Tensor:
    outside = (index < 0) | (index >= size)
    if index.device.type != "cpu":
        assert_on_device(~outside.any(), f"attnfuse: an index is out of range for size {size}")
    elif outside.any():
        raise IndexOutOfRange(
            f"attnfuse: index {index[outside][0]} is out of range for size {size}"
        )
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


# For indices that PyTorch's own operators go on to use: Inductor would check them mid-write.
checked_index = define(
    "checked_index(Tensor index, SymInt size) -> Tensor",
    _checked_index,
    lambda index, size: index.new_empty(index.shape),
)
snapshot = define("snapshot(Tensor source) -> Tensor", _snapshot, _empty_like)
attention = define(f"attention({_CALL}, Tensor? summary) -> Tensor", _attention, _fake_attention)
attention_with_stats = define(
    f"attention_with_stats({_CALL}, Tensor? summary) -> (Tensor, Tensor)",
    _with_stats,
    _fake_with_stats,
)
mask_summary = define(f"mask_summary({_CALL}, bool flat=False) -> Tensor", _summary, _fake_summary)
kv_update = define(
    "kv_update(str program, Tensor(a!)[] caches, Tensor[] tensors, SymInt[] ints) -> ()",
    launch.update,
    _fake_update,
)
site_gradients = define(
    f"site_gradients({_CALL}, Tensor? summary, Tensor out, Tensor stats, Tensor d_out, "
    "Tensor? d_sum, int[] wanted) -> Tensor[]",
    launch.gradients,
    _fake_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.program, tensors, ctx.ints, summary = inputs
    ctx.wanted = [n for n, tensor in enumerate(tensors) if tensor.requires_grad]
    ctx.save_for_backward(*tensors, summary, *output)


def _backward(ctx: Any, d_out: Tensor, d_stats: Tensor) -> tuple[Any, ...]:
    """The maximum counts as a constant, which is right for the result and the log-sum-exp."""
    *tensors, summary, out, stats = ctx.saved_tensors
    found = site_gradients(
        ctx.program, tensors, ctx.ints, summary, out, stats, d_out, d_stats[1], ctx.wanted
    )
    by_position = dict(zip(ctx.wanted, found))
    return None, [by_position.get(n) for n in range(len(tensors))], None if ctx.ints else [], None


def refuse_backward(ctx: Any, *gradients: Any) -> None:
    raise RuntimeError("attnfuse: fused attention has no double backward")


torch.library.register_autograd(attention_with_stats, _backward, setup_context=_save, lib=library)
torch.library.register_autograd(snapshot, lambda ctx, gradient: gradient, lib=library)
torch.library.register_autograd(site_gradients, refuse_backward, lib=library)
