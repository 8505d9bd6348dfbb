"""Scales are calibrated on the real tokens of a batch that succeeded."""

import torch
from torch import Tensor

from attnfuse.serving.checks import INDICES, expect
from attnfuse.serving.layers.context import ForwardContext, required
from attnfuse.serving.layers.layer import Layer
from attnfuse.serving.layers.scales import overwrite
from attnfuse.serving.layers.specs import AttentionType
from attnfuse.serving.ops.batches import locate


def calibrate(
    context: ForwardContext, layer: Layer, query: Tensor, key: Tensor | None, value: Tensor | None
) -> None:
    """Until the layer's attention has succeeded, `undo` can restore the old scales."""
    metadata, slots = context.metadata_for(layer.layer_name), context.slots_for(layer.layer_name)
    owner = layer.cache_owner()
    if metadata is None or (owner is layer and (slots is None or key is None)):
        return  # nothing will be stored, and what was stored earlier must keep its meaning
    starts = required(metadata, "query_start_loc")
    expect("query_start_loc", starts, (None,), INDICES, query.device)
    if len(starts) < 2:
        return
    sequence, _, real_queries = locate(starts, len(query))
    if owner is not None:
        lengths = required(metadata, "seq_lens")
        expect("seq_lens", lengths, (len(starts) - 1,), INDICES, query.device)
        real_queries &= lengths[sequence] > 0
    if slots is None or owner is None:
        real_keys = real_queries
    elif layer.attn_type == AttentionType.ENCODER_DECODER:  # its keys are other tokens
        real_keys = _have_slots(slots, query if key is None else key)
    else:
        real_keys = _have_slots(slots, query)
        real_queries &= real_keys
    if owner is not layer:
        key = value = None  # only the scale of its queries is its own
    elif not real_keys.any():
        return
    before = [scale.clone() for scale in layer.scales()]
    stored = (None if x is None else x[: len(real_keys)][real_keys[: len(x)]] for x in (key, value))
    layer.calc_kv_scales(query[real_queries], *stored)
    context.scales_before[layer.layer_name] = before


def undo(context: ForwardContext, layer: Layer) -> None:
    """After a failed batch: restore the scales that it set, so that the next batch calibrates."""
    before = context.scales_before.pop(layer.layer_name, None)
    if before is not None:
        for scale, numbers in zip(layer.scales(), before):
            overwrite(scale, numbers)
        layer.calculate_kv_scales = True


def _have_slots(slots: Tensor, tokens: Tensor) -> Tensor:
    expect("slot_mapping", slots, (None,), INDICES, tokens.device)
    found = torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)
    found[: len(slots)] = slots[: len(tokens)] >= 0
    return found
