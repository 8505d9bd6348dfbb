"""Inductor's caches return code that was compiled for an older custom op (torch 2.11 to 2.14).

Their keys hold an op's name, but not its fake, backward or lowering. Any backend may compile
attnfuse's ops, and backward is compiled long after forward, so no block could hold a setting for
that time. The key's constructor is wrapped instead. A graph with no op of ours keeps its key.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import fx

_by_argument: dict[str, object] = {}


def depends_on(argument: str, hidden: object) -> None:
    """For a fake that looks `hidden` up by a string argument: the graph holds only the string."""
    _by_argument[argument] = hidden


@functools.cache
def add_to_keys(source_hash: Callable[[], str]) -> None:
    """Call from a fake, which runs before any graph that holds its op is looked up."""
    from torch._inductor.codecache import FxGraphHashDetails

    construct = FxGraphHashDetails.__init__  # AOTAutograd's key calls it too

    @functools.wraps(construct)
    def with_attnfuse(details: Any, gm: fx.GraphModule | None, *args: Any, **kwargs: Any) -> None:
        construct(details, gm, *args, **kwargs)
        parts = gm.modules() if isinstance(gm, fx.GraphModule) else ()
        code = "".join(part.code for part in parts if isinstance(part, fx.GraphModule))
        if "torch.ops.attnfuse." in code:
            hidden = [item for item in list(_by_argument.items()) if repr(item[0]) in code]
            details.attnfuse = f"{source_hash()} {sorted(hidden)}"

    FxGraphHashDetails.__init__ = with_attnfuse  # type: ignore[method-assign,assignment]
