"""Blocks that return their attention weights, whether or not anyone asked.

Only the code around such a block shows that the weights are dropped, so the model has to be
compiled whole for its attention to fuse. This comes to light when the first block is traced, and
the call is then begun again, provided that no block has run and so no cache has changed.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch import fx

from attnfuse.compat import dynamo
from attnfuse.hf.interrupts import with_cleanup

_KEEP_WEIGHTS = {"to", "type", "type_as", "float", "dropout", "view", "reshape", "contiguous"}


class _Restart(Exception):
    pass


class _Restartable(threading.local):
    may_restart = False


_thread = _Restartable()


def by_blocks_or_whole(by_blocks: Callable[[], Any], whole: Callable[[], Any]) -> Any:
    """`whole` runs if `by_blocks` had to be left, because its first block returns weights."""

    def attempt() -> Any:
        _thread.may_restart = True
        return by_blocks()

    try:
        return with_cleanup(attempt, a_block_has_run)
    except Exception as error:
        if not isinstance(getattr(error, "inner_exception", None), _Restart):  # Dynamo wraps it
            raise
    return whole()


def a_block_has_run() -> None:
    _thread.may_restart = False


def check(module: fx.GraphModule) -> None:
    is_whole_block = dynamo.graph_break(module) is None
    results = module.graph.output_node().all_input_nodes
    if _thread.may_restart and is_whole_block and any(map(_is_weights, results)):
        raise _Restart
    _thread.may_restart = False  # this graph is about to run


def _is_weights(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", node.target)
    if name in _KEEP_WEIGHTS and node.op != "placeholder" and node.all_input_nodes:
        return _is_weights(node.all_input_nodes[0])
    return name == "softmax" and dynamo.example(node).ndim > 2  # a router's has two dimensions
