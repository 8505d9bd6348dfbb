"""Appending to a `DynamicCache` in place.

Between calls a layer is transformers' own, and its `keys` and `values` are views of buffers with
room to spare. A step writes past the end of those views, so no tensor that a caller holds changes.
That is done only if the layer still holds the newest views. After `crop`, a reordering of beams or
a copy it holds other tensors, and the next step moves them to new buffers.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer


class _Appending(DynamicLayer):
    """Stands in for a layer while its block runs. The tokens lie in [start, stop) of the rooms."""

    def __init__(self, keys: Tensor, values: Tensor, tokens: int) -> None:
        self.start, self.stop = 0, keys.shape[2]
        # Under twice what is filled, and never quite full, which would need a graph of its own.
        capacity = (self.stop + tokens) * 3 // 2
        self.key_room, self.value_room = _with_room(keys, capacity), _with_room(values, capacity)
        self.assigned_keys: Tensor | None = None
        self.assigned_values: Tensor | None = None
        self.handed_out: tuple[Any, ...] = ()  # where the layer's newest views lie

    @property
    def keys(self) -> Tensor:
        if self.assigned_keys is not None:
            return self.assigned_keys
        return self.key_room[:, :, self.start : self.stop]

    @keys.setter
    def keys(self, tensor: Tensor) -> None:
        self.assigned_keys = tensor

    @property
    def values(self) -> Tensor:
        if self.assigned_values is not None:
            return self.assigned_values
        return self.value_room[:, :, self.start : self.stop]

    @values.setter
    def values(self, tensor: Tensor) -> None:
        self.assigned_values = tensor

    def adopt(self, layer: Any) -> None:
        """Take the layer's other attributes. Its views are left out, so that they can be freed."""
        self.__dict__.update(vars(layer), keys=None, values=None)

    def is_in_rooms(self) -> bool:
        return self.assigned_keys is None and self.assigned_values is None

    def has_room(self, tokens: int) -> bool:
        return self.stop + tokens < self.key_room.shape[2]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        tokens = key_states.shape[-2]
        fits = _fits(key_states, self.key_room, tokens) and _fits(
            value_states, self.value_room, tokens
        )
        if not (fits and self.is_in_rooms() and self.has_room(tokens)):
            return super().update(key_states, value_states, *args, **kwargs)
        self.key_room[:, :, self.stop : self.stop + tokens] = key_states
        self.value_room[:, :, self.stop : self.stop + tokens] = value_states
        self.stop += tokens
        visible = self.keys, self.values
        self.advance(tokens)
        return visible

    def advance(self, tokens: int) -> None:
        pass


class _Sliding(_Appending, DynamicSlidingWindowLayer):
    def advance(self, tokens: int) -> None:
        self.cumulative_length += tokens
        self.start = torch.sym_max(self.start, self.stop - self.sliding_window + 1)


_STAND_INS = {DynamicLayer: _Appending, DynamicSlidingWindowLayer: _Sliding}
_OWN_ATTRIBUTES = {"start", "stop", "key_room", "value_room", "assigned_keys", "assigned_values"}
_OWN_ATTRIBUTES |= {"handed_out"}
# By a layer's `keys`: its stand-in. An entry dies with the view, and is taken out by the
# step that appends, so that of two caches that share tensors only one writes past them.
_newest = WeakIdKeyDictionary()


def stand_in(layer: Any, tokens: int) -> Any:
    """A layer with the same contents and room for more, or the same layer if that is not safe."""
    kind = _STAND_INS.get(type(layer))
    if kind is None or torch.is_grad_enabled() or tokens < 1 or not _is_ordinary(layer):
        return layer
    if _is_patched(layer):
        return layer
    found: Any = _newest.pop(layer.keys, None)
    if not (
        type(found) is kind
        and found.handed_out == (_place(layer.keys), _place(layer.values))
        and found.has_room(tokens)
        and found.key_room.is_inference() == torch.is_inference_mode_enabled()
    ):
        found = kind(layer.keys, layer.values, tokens)
    found.adopt(layer)
    return found


def settle(layer: Any, shown: Any) -> None:
    """Leave the layer as the block would have, had it been given the layer itself."""
    if shown is not layer:
        vars(layer).update({n: x for n, x in vars(shown).items() if n not in _OWN_ATTRIBUTES})
        layer.keys, layer.values = shown.keys, shown.values
        if shown.is_in_rooms():
            # With versions of their own, or the next step would look to autograd like an edit.
            layer.keys, layer.values = layer.keys.data, layer.values.data
            shown.handed_out = _place(layer.keys), _place(layer.values)
            _newest[layer.keys] = shown
    if type(layer) is DynamicSlidingWindowLayer and _is_ordinary(layer):
        keys = layer.keys
        window_bytes = keys.nbytes // keys.shape[2] * layer.sliding_window
        if keys.untyped_storage().nbytes() >= 2 * window_bytes:  # the tail of a long prompt
            layer.keys, layer.values = keys.clone(), layer.values.clone()


def _is_patched(layer: Any) -> bool:
    """Whether someone has put in an `update` of their own, which a stand-in would pass by."""
    code = getattr(type(layer).update, "__code__", None)
    return "update" in vars(layer) or code is None or code.co_filename != cache_utils.__file__


def _place(view: Tensor) -> tuple[Any, ...]:
    return view.data_ptr(), view.dtype, view.shape, view.stride()


def _is_ordinary(layer: Any) -> bool:
    keys, values = layer.keys, layer.values
    return (
        type(keys) is type(values) is Tensor
        and keys.ndim == values.ndim == 4
        and keys.shape[2] == values.shape[2] > 0
        and not getattr(layer, "record_past", False)  # it then keeps more than its window
        and getattr(layer, "sliding_window", 2) > 1
    )


def _with_room(filled: Tensor, capacity: int) -> Tensor:
    batch, heads, length, size = filled.shape
    # Zeros, because saving or copying a view takes its whole storage along.
    room = filled.new_zeros(batch, heads, capacity, size)
    room[:, :, :length] = filled
    return room


def _fits(new: Tensor, room: Tensor, tokens: int) -> bool:
    """Assignment would broadcast and cast where `cat` refuses and promotes."""
    shape = (room.shape[0], room.shape[1], tokens, room.shape[3])
    return new.shape == shape and new.dtype == room.dtype and new.device == room.device
