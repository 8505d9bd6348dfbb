"""From a padded batch to the packed one that the varlen ops take, and back."""

import torch
from torch import Tensor

from attnfuse.runtime.ops import checked_index
from attnfuse.serving.checks import INDICES, expect


def unpad_input(
    hidden_states: Tensor,  # [batch, length, ...]
    attention_mask: Tensor,  # [batch, length]; zero for padding
    unused_mask: Tensor | None = None,  # tokens that are packed too, but not counted as used
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The packed tokens, their places in the flattened batch, the cumulative lengths, the longest
    length, and how many tokens of each sequence are used."""
    expect("attention_mask", attention_mask, (None, None), device=hidden_states.device)
    features = [None] * (hidden_states.ndim - 2)
    expect("hidden_states", hidden_states, (*attention_mask.shape, *features))
    kept = used = attention_mask != 0
    if unused_mask is not None:
        expect("unused_mask", unused_mask, used.shape, device=used.device)
        kept = used | (unused_mask != 0)
    lengths = torch.nn.functional.pad(kept.sum(1), (1, 0))
    places = kept.flatten().nonzero()[:, 0]
    tokens = hidden_states.flatten(0, 1).index_select(0, places)
    starts, longest = lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
    return tokens, places, starts, longest, used.sum(1, dtype=torch.int32)


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows at `indices`: packs a flattened batch by the places that `unpad_input` gave."""
    expect("indices", indices, (None,), INDICES, input.device)
    return input.index_select(0, checked_index(indices, input.shape[0], "indices"))


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """[batch, seqlen, ...], with the packed tokens at `indices` and zeros elsewhere."""
    expect("indices", indices, hidden_states.shape[:1], INDICES, hidden_states.device)
    places = checked_index(indices, batch * seqlen, "indices").long()
    padded = hidden_states.new_zeros((batch * seqlen, *hidden_states.shape[1:]))
    return padded.index_put_((places,), hidden_states).unflatten(0, (batch, seqlen))
