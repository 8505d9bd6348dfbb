"""Telling Inductor which ops its CUDA graphs must leave out."""

import torch


def exclude_ops(namespace: str) -> None:
    """An op's tags are meant to be fixed when it is defined, but the GPU is not known by then."""
    ops = getattr(torch.ops, namespace)
    for op in [getattr(ops, name).default for name in ops]:
        if torch.Tag.cudagraph_unsafe not in op.tags:
            op._tags = [*op.tags, torch.Tag.cudagraph_unsafe]
