"""Inductor drops a copy whose source is written, or is read by backward (torch 2.11 to 2.14).

`pool[1:] = pool[:-1].clone()` then reads what it has just written, and a returned `pool.clone()` is
the pool. `passes/rewrite/overlaps.py` puts an op that Inductor cannot see into before such copies.

https://github.com/pytorch/pytorch/issues/197829
https://github.com/pytorch/pytorch/issues/198131
"""

import functools

_DECOMPOSED = ("_to_copy", "roll")  # into operators of Inductor's table


@functools.cache
def droppable() -> frozenset[str]:
    """The names of the ATen operators that Inductor may replace by an argument."""
    from torch._inductor.fx_passes.post_grad import noop_registry

    return frozenset([*(op.overloadpacket.__name__ for op in noop_registry), *_DECOMPOSED])
