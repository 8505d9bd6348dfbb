"""Write depyf's decompiled code and attnfuse's dump side by side.

python examples/debug_with_depyf.py DIR
"""

import sys
from pathlib import Path

import depyf
import torch


def attention(q, k, v):
    position = torch.arange(q.shape[-2])
    scores = (q @ k.mT / 8).masked_fill(position > position[:, None], -torch.inf)
    return scores.softmax(-1) @ v


def main(folder):
    compiled = torch.compile(attention, backend="attnfuse", options={"dump": folder / "attnfuse"})
    with depyf.prepare_debug(str(folder / "depyf")):
        compiled(*torch.randn(3, 1, 4, 256, 64))
    print(f"Open {folder / 'attnfuse' / 'index.html'}, and the sources in {folder / 'depyf'}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "debug"))
