"""Writes the files that a release stores, each with inputs and the results that eager gives.

Run it with the release on the path: `python tests/stored/write.py FOLDER RELEASE`.
"""

import math
import sys
from pathlib import Path

import torch
from torch import nn

import attnfuse
from attnfuse import serving


class Sites(nn.Module):
    """A softmax, a site with no softmax, and statistics of the weights."""

    def forward(self, q, k, v):
        hidden = torch.arange(q.shape[2])[:, None] < torch.arange(k.shape[2])
        plain = (q @ k.mT / 4).masked_fill(hidden, -math.inf).softmax(-1) @ v
        gated = (k @ q.mT / 4).sigmoid().masked_fill(hidden, 0.0) @ v
        scores = v @ k.mT
        return plain, gated, scores.softmax(-1) @ q, scores.logsumexp(-1), scores.amax(-1)


def write_programs(folder, version):
    for name, trains in (("sites", False), ("training", True)):
        inputs = tuple(torch.randn(1, 2, 9, 16, requires_grad=trains) for _ in "qkv")
        with torch.set_grad_enabled(trains):
            program = attnfuse.export(Sites(), inputs)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds this file's path
        torch.export.save(program, folder / f"{name}-{version}.pt2")


def layers(release):
    """Inside a model, which owns the sinks and the projection."""
    model, fp8 = nn.Module(), serving.CacheConfig(block_size=4, cache_dtype="fp8")

    def attention(name, **options):
        return serving.Attention(4, 16, 0.25, 2, prefix=f"{release}.{name}", **options)

    model.sinks = nn.Parameter(torch.randn(4), requires_grad=False)
    model.sunk = attention("sunk", sinks=model.sinks, alibi_slopes=[0.3, 0.2, 0.1, 0.05])
    model.sharing = attention("sharing", kv_sharing_target_layer_name=f"{release}.sunk")
    model.scaled = attention("scaled", cache_config=fp8, quant_config=object())
    model.scaled.k_scale.fill_(0.02)
    projection = nn.Linear(16, 32, bias=False)
    model.mla = serving.MLAAttention(2, 0.25, 8, 8, 8, None, 16, projection, prefix=release)
    for layer in model.children():
        layer.process_weights_after_loading(torch.float32)
        spec = layer.get_kv_cache_spec()
        if layer is not model.sharing:
            layer.kv_cache = torch.zeros(spec.shape(2), dtype=spec.dtype)
    return model


@torch.no_grad()
def write_model(folder, release):
    """It is stored between two steps, so the second needs the cache that the first wrote."""
    model = layers(release)

    def step(first, count):
        fields = ([0, count], [first + count], [[0, 1]])
        metadata = serving.AttentionMetadata(
            *(torch.tensor(x, dtype=torch.int32) for x in fields),
            slot_mapping=torch.arange(first, first + count),
        )
        qkv = [torch.randn(count, heads, 16) for heads in (4, 2, 2)]
        latent = [torch.randn(count, *shape) for shape in ((2, 16), (16,), (1, 8))]
        inputs = {name: latent if name == "mla" else qkv for name, _ in model.named_children()}
        with serving.set_forward_context(metadata):
            return metadata, {n: (x, model.get_submodule(n)(*x)) for n, x in inputs.items()}

    step(0, 5)
    second = step(5, 2)  # running it again writes the same slots
    torch.save((model, *second), folder / f"layers-{release}.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    write_model(Path(sys.argv[1]), sys.argv[2])
    if hasattr(attnfuse, "export"):
        from attnfuse.ir.text import VERSION

        write_programs(Path(sys.argv[1]), VERSION)
