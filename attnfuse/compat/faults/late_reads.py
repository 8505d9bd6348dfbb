"""Inductor computes `cache * 2` after a custom op's later write (torch 2.11 to 2.14).

It delays pointwise work until something needs the result. Its own writes first force what still
reads their target, and a custom op's do not.
"""

from typing import Any

from attnfuse.compat.dispatch import arguments, tree_leaves


def finish_readers(graph: Any, op: Any, args: Any, kwargs: Any) -> None:
    """Call before the op is lowered."""
    for tensor in tree_leaves(
        [x for _, x, is_written in arguments(op, args, kwargs) if is_written]
    ):
        if tensor is not None and (name := tensor.maybe_get_name()):
            graph.mark_buffer_mutated(name)
