"""Defining an op in `torch.ops.attnfuse`.

They are plain `Library` ops, which cost a third of a `custom_op` to call. Only those that return
stats pay for autograd.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from attnfuse.compat.autograd import in_forward_mode, may_have_tangents
from attnfuse.compat.dispatch import arguments, tensors_in
from attnfuse.compat.faults import stale_graphs
from attnfuse.compat.inductor import add_direct_call, teach_inductor

library = torch.library.Library("attnfuse", "FRAGMENT")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any], *tags: Any) -> Any:
    name = schema.partition("(")[0]
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *tags))
    op = getattr(torch.ops.attnfuse, name).default
    library.impl(name, _below_autograd(op, run), "CompositeExplicitAutograd")
    if "=" not in schema:  # the dispatcher fills in defaults
        add_direct_call(op, run)

    def traced(*args: Any, **kwargs: Any) -> Any:
        teach_inductor(op)  # whichever backend is compiling
        stale_graphs.add_to_keys(source_hash)
        return fake(*args, **kwargs)

    torch.library.register_fake(op, traced, lib=library)
    return op


def define_composite(schema: str, run: Callable[..., Any]) -> Any:
    """An op that an export keeps whole, and that autograd and the compilers see through."""
    name = schema.partition("(")[0]
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, run, "CompositeImplicitAutograd")
    return getattr(torch.ops.attnfuse, name).default


def _below_autograd(op: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse tangents, which autograd would drop silently. And raise the version of each written
    tensor, which is how autograd notices a write."""
    written = [n for n, (_, _, writes) in enumerate(arguments(op, (), {})) if writes]

    def call(*args: Any) -> Any:
        if in_forward_mode() and may_have_tangents(tensors_in(args)):
            raise NotImplementedError(f"attnfuse: {op} got a tangent, but has no forward-mode AD")
        result = run(*args)
        for n in written:
            if n < len(args) and args[n] is not None:
                torch.autograd.graph.increment_version(args[n])
        return result

    return call


@functools.cache
def source_hash() -> str:
    """For Inductor's cache key, which would not notice a changed schema, fake or backward."""
    package = Path(__file__).parent.parent
    files = sorted(package.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
