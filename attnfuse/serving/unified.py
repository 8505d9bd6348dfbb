"""The ops that layers are made of. Each finds its layer by name, and its batch in the context.

No length or table enters the graph, so one graph serves every batch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse import ops
from attnfuse.serving import fp8
from attnfuse.serving.checks import FLOATS, expect, invalid
from attnfuse.serving.context import ForwardContext, get_forward_context
from attnfuse.serving.layer import Layer, find_layer


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # A CUDA graph would replay the batch that it was recorded with.
    op = ops.define(schema, run, fake, torch.Tag.cudagraph_unsafe)
    ops.library.impl(op, torch.library.fallthrough_kernel, "Autograd")  # inference only
    return op


def _calibrate(query: Tensor, key: Any, value: Any, layer_name: str, token: Any = None) -> None:
    layer = find_layer(layer_name)
    if layer.calculate_kv_scales:
        layer.calc_kv_scales(query, key, value)


def _load(context: ForwardContext, layer: Layer) -> None:
    """Ahead of the layer's own write too, which pages that arrive would otherwise undo."""
    if context.before_read is not None and layer.layer_name not in context.loaded:
        owner = layer.cache_owner()
        if owner is not None:
            context.before_read(layer.layer_name, owner.bound_cache())
            context.loaded.add(layer.layer_name)


def _update(key: Tensor, value: Tensor, layer_name: str, token: Any = None) -> Tensor:
    context, layer = get_forward_context(), find_layer(layer_name)
    slots = context.slots_for(layer_name)
    if slots is not None and layer.cache_owner() is layer:
        _load(context, layer)
        layer.store(context, key, value, slots)
        if context.after_write is not None:
            context.after_write(layer_name, layer.bound_cache())
    return key.new_empty(0)


def _attend(
    query: Tensor,
    key: Any,
    value: Any,
    layer_name: str,
    dependency: Any = None,
    token: Any = None,
    *extra: Any,
) -> Tensor:
    context, layer = get_forward_context(), find_layer(layer_name)
    metadata = context.metadata_for(layer_name)
    if metadata is None:
        return _fake_attend(query, key, value, layer_name).zero_()
    _load(context, layer)
    context.loaded.discard(layer_name)
    with torch.no_grad():
        return layer.attend(context, metadata, query, key, value, *extra)


def _fake_attend(query: Tensor, key: Any, value: Any, layer_name: str, *rest: Any) -> Tensor:
    layer = find_layer(layer_name)
    return query.new_empty((query.shape[0], layer.num_heads, layer.head_size_v))


def _fill(output: Tensor, scale: Tensor | None, block_scale: Tensor | None, run: Any) -> None:
    """`output` is written by a native copy, which is safe on a view where an op's write is not."""
    if block_scale is not None:
        raise invalid("output_block_scale", "asks for fp4 output, which is not supported")
    expect("output", output, dtypes=FLOATS if scale is None else fp8.FP8)
    if scale is not None and scale.numel() != 1:
        raise invalid("output_scale", f"must hold one number, not {scale.numel()}")
    result = run()
    if output.numel() != result.numel():
        raise invalid("output", f"must hold {list(result.shape)}, not {list(output.shape)}")
    result = result if scale is None else fp8.quantize(result, scale, output.dtype)
    output.copy_(result.view(output.shape))


def _define_with_output(attention: Any, inputs: str, rest: str) -> Any:
    def run(q: Tensor, k: Any, v: Any, output: Tensor, layer_name: str, *more: Any) -> None:
        scale, block_scale, *others = more + (None,) * (2 - len(more))
        _fill(output, scale, block_scale, lambda: attention(q, k, v, layer_name, *others))

    name = f"{attention.name().partition('::')[2]}_with_output"
    scales = "Tensor? output_scale=None, Tensor? output_block_scale=None"
    schema = f"{name}({inputs}, Tensor(a!) output, str layer_name, {scales}, {rest}) -> ()"
    ops.library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    ops.library.impl(name, run, "CompositeImplicitAutograd")
    return getattr(torch.ops.attnfuse, name).default


_QKV, _MLA = "Tensor query, Tensor? key, Tensor? value", "Tensor q, Tensor kv_c_normed, Tensor k_pe"
_WRITES = "str layer_name, Tensor(a!)? cache_token=None"
_READS = "Tensor? kv_cache_dummy_dep=None, Tensor? cache_token=None"
_SPARSE = f"{_READS}, Tensor? topk_indices=None"

maybe_calc_kv_scales = _define(
    f"maybe_calc_kv_scales({_QKV}, {_WRITES}) -> ()", _calibrate, lambda *args: None
)
torch.fx.node.has_side_effect(maybe_calc_kv_scales)
unified_kv_cache_update = _define(
    f"unified_kv_cache_update(Tensor key, Tensor value, {_WRITES}) -> Tensor",
    _update,
    lambda key, *rest: key.new_empty(0),
)
unified_attention = _define(
    f"unified_attention({_QKV}, str layer_name, {_READS}) -> Tensor", _attend, _fake_attend
)
unified_mla_attention = _define(
    f"unified_mla_attention({_MLA}, str layer_name, {_SPARSE}) -> Tensor", _attend, _fake_attend
)
unified_attention_with_output = _define_with_output(unified_attention, _QKV, _READS)
unified_mla_attention_with_output = _define_with_output(unified_mla_attention, _MLA, _SPARSE)
