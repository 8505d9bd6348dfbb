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

from attnfuse.compat.dispatch import arguments
from attnfuse.compat.inductor import add_direct_call, teach_inductor

library = torch.library.Library("attnfuse", "FRAGMENT")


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
    package = Path(__file__).parent.parent
    files = sorted(package.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
