"""A sentence encoder after `enable`, with and without `unpad`."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

import attnfuse
from benchmarks import models
from benchmarks.costs import Table
from benchmarks.machine import Machine
from benchmarks.race import BY_NAME, OURS, race

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_UNPADDED = f"{OURS}, unpad"


@torch.no_grad()
def speed(machine: Machine) -> Table:
    """MiniLM as `from_pretrained` gives it, in float32, in milliseconds. Skipping the padding could
    at best give "padded over real" times stock's speed; the rest comes from the linear layers. By
    name only attention differs from stock, so its saving is attention's share of `enable`'s."""
    stock = models.load(_MINILM, "sdpa", "AutoModel", dtype="auto")
    contenders = {
        OURS: attnfuse.hf.enable(copy.deepcopy(stock)),
        _UNPADDED: attnfuse.hf.enable(copy.deepcopy(stock), unpad=True),
        BY_NAME: models.load(_MINILM, "attnfuse", "AutoModel", dtype="auto"),
        "SDPA": stock,
    }
    header = ["call", "padded over real", "SDPA", "`enable`", "`unpad`", "`enable`'s speed-up"]
    table = [[*header, "`unpad`'s", "over padded over real", "attention's"]]
    for name, lengths in (
        ("one query of 12 tokens", torch.tensor([12])),
        ("32 texts of 8 to 128 tokens", torch.logspace(3, 7, 32, base=2).round().long()),
    ):
        mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
        ids, padding = torch.randint(1000, 20000, mask.shape) * mask, mask.numel() / int(mask.sum())
        calls = {who: functools.partial(_encode, m, ids, mask) for who, m in contenders.items()}
        row = race(name, dict(calls))
        peer, ours, unpadded = (row.seconds[who] for who in ("SDPA", OURS, _UNPADDED))
        cells = [name, f"{padding:.2f}", *(f"{x * 1e3:.3g}" for x in (peer, ours, unpadded))]
        cells += [f"**{peer / ours:.2f}**", f"**{peer / unpadded:.2f}**"]
        share = max(row.attentions_share or 0, 0)
        table.append([*cells, f"{peer / unpadded / padding:.2f}", f"{share:.0%}"])
    return table


def _encode(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
