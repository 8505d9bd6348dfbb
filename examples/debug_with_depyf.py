"""Write depyf's decompiled code and attnfuse's dump side by side.

python examples/debug_with_depyf.py DIR
"""

import sys
from pathlib import Path
from unittest import mock

import depyf
import torch
from torch._inductor.codecache import PyCodeCache


def attention(q, k, v):
    position = torch.arange(q.shape[-2])
    scores = (q @ k.mT / 8).masked_fill(position > position[:, None], -torch.inf)
    return scores.softmax(-1) @ v


def without_kernel_sources():
    """depyf 0.20 replaces this method, and lacks the argument that torch 2.16 added to it."""
    load = PyCodeCache.load_by_key_path

    def load_by_key_path(*args, kernel_sources=None, **kwargs):
        return load(*args, **kwargs)

    return mock.patch.object(PyCodeCache, "load_by_key_path", load_by_key_path)


def main(folder):
    compiled = torch.compile(attention, backend="attnfuse", options={"dump": folder / "attnfuse"})
    with depyf.prepare_debug(str(folder / "depyf")), without_kernel_sources():
        compiled(*torch.randn(3, 1, 4, 256, 64))
    print(f"Open {folder / 'attnfuse' / 'index.html'}, and the sources in {folder / 'depyf'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "debug"))
