"""Ways to see what compiled code really did."""

import re
from collections import Counter
from contextlib import contextmanager

import torch
from torch._dynamo.utils import counters

from attnfuse.runtime import launch


@contextmanager
def ops_run():
    """Counts the outermost operators by name, once the block has ended."""
    names = Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names.update(event.name for event in profile.events() if not _inside_an_op(event))


def _inside_an_op(event):
    parent = event.cpu_parent
    return parent is not None and (parent.name.startswith("attnfuse::") or _inside_an_op(parent))


def fused(names):
    return sum(n for name, n in names.items() if re.match("attnfuse::.*attention", name))


def largest_allocation(call):
    """In bytes."""
    return max(_allocations(call), default=0)


def unfreed_bytes(call):
    """Of the tensors that a call allocates."""
    return sum(_allocations(call))


def _allocations(call):
    """Freeing counts as negative."""
    cpu = torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[cpu], profile_memory=True) as profile:
        call()
    events = profile.profiler.kineto_results.events()
    return [event.nbytes() for event in events if event.name() == "[memory]"]


def watch_launches(observe, set_attribute=setattr):
    """Call `observe(plan, tensors)` at each launch."""
    field = launch.Prepared.kernel

    def watched(plan):
        def kernel(tensors, *rest):
            observe(plan, tensors)
            return field.__get__(plan)(tensors, *rest)

        return kernel

    set_attribute(launch.Prepared, "kernel", property(watched, field.__set__))


def graphs_compiled():
    return counters["stats"]["unique_graphs"]
