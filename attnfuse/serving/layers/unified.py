"""The ops that layers are made of. Each finds its layer by name, and its batch in the context.

No length or table enters the graph, so one graph serves every batch. The layer's own tensors do:
an op works on those that it is given, which in compiled code may be newer than the layer's. A
caller that leaves them out gets the layer's, and the compiler does not see them.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat.dynamo import edit_whole_graph
from attnfuse.compat.faults import stale_graphs
from attnfuse.compat.faults.shared_inputs import guard_shared_offsets
from attnfuse.compat.functional import when_functionalised
from attnfuse.compat.inductor import add_direct_call
from attnfuse.runtime.library import library
from attnfuse.serving import fp8
from attnfuse.serving.checks import FLOATS, expect, invalid, refuse_tangents
from attnfuse.serving.layers import calibration
from attnfuse.serving.layers.context import (
    ForwardContext,
    define_on_context,
    get_forward_context,
    has_forward_context,
)
from attnfuse.serving.layers.graphs import complete_graph
from attnfuse.serving.layers.layer import Layer, State, find_layer
from attnfuse.serving.layers.scales import overwrite
from attnfuse.serving.ops import views


def _calibrate(
    query: Tensor, key: Any, value: Any, layer_name: str, token: Any = None, *scales: Any
) -> None:
    layer = find_layer(layer_name)
    if not layer.calculate_kv_scales:
        return
    if scales or has_forward_context():
        context = get_forward_context()
        try:
            calibration.calibrate(context, layer, query, key, value)
        except BaseException:
            _abandon(context, layer)
            raise
    else:  # called on its own, with no batch to tell padding by
        layer.calc_kv_scales(query, key, value)
    if not layer.calculate_kv_scales:
        for given, own in zip(scales, layer.scales()):
            if given is not None and given is not own:
                overwrite(given, own)


def _completed(state: State, layer: Layer) -> State:
    """Fill in the tensors that the caller left out with the layer's own."""
    own = layer.state()
    if state.kv_cache is not None:
        own = own._replace(value_cache=None)
    return State(*(theirs if ours is None else ours for ours, theirs in zip(state, own)))


def _load(context: ForwardContext, layer: Layer, state: State) -> None:
    """Call `before_read`. It must precede the layer's write, or the loaded pages would erase it."""
    if context.before_read is not None and layer.layer_name not in context.loaded:
        owner = layer.cache_owner()
        if owner is not None:
            context.before_read(layer.layer_name, owner.cache_in(state))
            context.loaded.add(layer.layer_name)


def _abandon(context: ForwardContext, layer: Layer) -> None:
    """Discard what a failed call left in the context and in the layer."""
    context.loaded.discard(layer.layer_name)
    context.shown.pop(layer.layer_name, None)
    calibration.undo(context, layer)


def _update(key: Any, value: Any, layer_name: str, token: Any = None, *given: Any) -> Tensor:
    context, layer = get_forward_context(), find_layer(layer_name)
    try:
        refuse_tangents(key=key, value=value)
        state, slots = State(*given), context.slots_for(layer_name)
        if state.kv_cache is None or (layer.quantised and state.k_scale is None):
            state = _completed(state, layer)
        if key is None:
            if context.metadata_for(layer_name) is not None:
                _load(context, layer, state)
        elif slots is not None and layer.cache_owner() is layer:
            _load(context, layer, state)
            layer.store(context, state, key, value, slots)
            if context.after_write is not None:
                context.after_write(layer_name, layer.cache_in(state))
    except BaseException:
        _abandon(context, layer)
        raise
    return _dependency(key, value, token)


def _dependency(key: Any, value: Any, token: Any) -> Tensor:
    if (key is None) != (value is None) or (key is None and token is None):
        raise invalid("key", "and value are both needed")
    return (token if key is None else key).new_empty(0)


def _fake_update(key: Any, value: Any, layer_name: str, token: Any = None, *given: Any) -> Tensor:
    _check_devices(key, value, token, *given)
    edit_whole_graph(complete_graph)
    return _dependency(key, value, token)


def _attend(
    query: Tensor,
    key: Any,
    value: Any,
    layer_name: str,
    dependency: Any = None,
    token: Any = None,
    chosen: Any = None,
    value_size: int | None = None,
    *given: Any,
) -> Tensor:
    context, layer = get_forward_context(), find_layer(layer_name)
    try:
        refuse_tangents(query=query, key=key, value=value)
        metadata = context.metadata_for(layer_name)
        if metadata is None:
            return query.new_zeros((query.shape[0], layer.num_heads, layer.head_size_v))
        state = _completed(State(*given), layer) if value_size is None else State(*given)
        if chosen is not None:
            state = state._replace(topk_indices=chosen)
        _load(context, layer, state)
        context.loaded.discard(layer_name)
        with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
            result = layer.attend(context, state, metadata, query, key, value)
    except BaseException:
        _abandon(context, layer)
        raise
    context.scales_before.pop(layer_name, None)
    return result


def _fake_attend(
    query: Tensor,
    key: Any,
    value: Any,
    layer_name: str,
    dependency: Any = None,
    token: Any = None,
    chosen: Any = None,
    value_size: int | None = None,
    *given: Any,
) -> Tensor:
    _check_devices(query, key, value, dependency, token, chosen, *given)
    edit_whole_graph(complete_graph)
    if value_size is not None:
        return query.new_empty((*query.shape[:2], value_size))
    layer = find_layer(layer_name)
    # The graph does not hold these sizes, and the compile cache outlives the layer.
    stale_graphs.depends_on(layer_name, (layer.num_heads, layer.head_size_v))
    return query.new_empty((query.shape[0], layer.num_heads, layer.head_size_v))


def _without_indices(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`unified_attention` has the arguments of `unified_mla_attention`, less `topk_indices`."""
    return lambda *args: function(*args[:6], None, *args[6:]) if args[6:] else function(*args)


def _check_devices(first: Tensor | None, *others: Tensor | None) -> None:
    """One tensor on `meta` makes PyTorch run an op's fake, whose result holds anything."""
    if first is not None and not first.is_meta:
        for tensor in others:
            if tensor is not None and tensor.is_meta:
                raise invalid("an argument", "is on the meta device, but the tokens are not")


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
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, run, "CompositeImplicitAutograd")
    return getattr(torch.ops.attnfuse, name).default


_QKV, _MLA = "Tensor query, Tensor? key, Tensor? value", "Tensor q, Tensor kv_c_normed, Tensor k_pe"
_WRITES = "str layer_name, Tensor(a!)? cache_token=None"
_ORDER = "Tensor? kv_cache_dummy_dep=None, Tensor? cache_token=None"
_STATE = ", ".join(["int? value_size=None", *(f"Tensor? {x}=None" for x in State._fields[:-1])])
_READS, _SPARSE = f"{_ORDER}, {_STATE}", f"{_ORDER}, Tensor? topk_indices=None, {_STATE}"

maybe_calc_kv_scales = define_on_context(
    f"maybe_calc_kv_scales({_QKV}, {_WRITES}, Tensor(b!)? q_scale=None, "
    "Tensor(c!)? k_scale=None, Tensor(d!)? v_scale=None) -> ()",
    _calibrate,
    lambda *args: None,
)
torch.fx.node.has_side_effect(maybe_calc_kv_scales)
unified_kv_cache_update = define_on_context(
    f"unified_kv_cache_update(Tensor? key, Tensor? value, {_WRITES}, Tensor(b!)? kv_cache=None, "
    "Tensor(c!)? value_cache=None, Tensor? k_scale=None, Tensor? v_scale=None) -> Tensor",
    _update,
    _fake_update,
)
unified_attention = define_on_context(
    f"unified_attention({_QKV}, str layer_name, {_READS}) -> Tensor",
    _without_indices(_attend),
    _without_indices(_fake_attend),
)
unified_mla_attention = define_on_context(
    f"unified_mla_attention({_MLA}, str layer_name, {_SPARSE}) -> Tensor", _attend, _fake_attend
)
# Both take their arguments with or without the defaults, so Inductor can skip the dispatcher.
add_direct_call(unified_attention, _without_indices(_attend))
add_direct_call(unified_mla_attention, _attend)
unified_attention_with_output = _define_with_output(unified_attention, _QKV, _READS)
unified_mla_attention_with_output = _define_with_output(unified_mla_attention, _MLA, _SPARSE)


def update(layer: Layer, state: State, token: Tensor, key: Any, value: Any) -> Tensor:
    """A layer's call of `unified_kv_cache_update`. With no key, only `before_read` may write."""
    caches = state.kv_cache, state.value_cache
    for cache in caches:
        if cache is not None:
            guard_shared_offsets(cache)
    scales = state.k_scale, state.v_scale
    return unified_kv_cache_update(key, value, layer.layer_name, token, *caches, *scales)


# The form that the update takes in a functionalised graph, which `views` explains.


def _update_in_base(
    key: Tensor | None,
    value: Tensor | None,
    name: str,
    token: Tensor | None,
    base: Any,
    value_base: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    dtype: Any,
    place: list[int],
    value_dtype: torch.dtype | None,
    value_place: list[int],
) -> Tensor:
    cache, values = None if base is None else views.view_at(base, dtype, place), None
    if value_dtype is not None:
        values = views.view_at(base if value_base is None else value_base, value_dtype, value_place)
    return _update(key, value, name, token, cache, values, k_scale, v_scale)


_update_in_base_op = define_on_context(
    "kv_cache_update_in_base(Tensor? key, Tensor? value, str layer_name, Tensor(a!)? cache_token, "
    "Tensor(b!)? base, Tensor? value_base, Tensor? k_scale, Tensor? v_scale, ScalarType? dtype, "
    "SymInt[] place, ScalarType? value_dtype, SymInt[] value_place) -> Tensor",
    _update_in_base,
    lambda *args: _fake_update(*args[:8]),
)
_declare_write = define_on_context(
    "declare_write(Tensor(a!) base, Tensor? after) -> ()", lambda *args: None, lambda *args: None
)


@when_functionalised(unified_kv_cache_update, library)
def _update_bases(key: Any, value: Any, name: str, token: Any = None, *given: Any) -> Tensor:
    """Inductor copies one of two written arguments that share a storage. So a second cache tensor
    is declared as written by an empty op on each side, and between them no one else can see it."""
    state = State(*given)
    if token is None and key is not None:  # Inductor fails on an op whose written tensors are None
        token = key.new_zeros(1)
    base, *place = views.place_of(state.kv_cache)
    value_base, *value_place = views.place_of(state.value_cache)
    value_base = None if value_base is base else value_base
    if value_base is not None:
        _declare_write(value_base, None)
    tensors = base, value_base, state.k_scale, state.v_scale
    done = _update_in_base_op(key, value, name, token, *tensors, *place, *value_place)
    if value_base is not None:
        _declare_write(value_base, done)
    return done
