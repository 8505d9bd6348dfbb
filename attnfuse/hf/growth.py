"""Appending to a `DynamicCache` in place, while `generate` runs.

A growing layer keeps its tokens in buffers with spare capacity, and no caller ever sees those.
Whoever reads its `keys` or `values` gets tensors as stock would have made them, and the layer then
concatenates as stock does. When `generate` ends, every layer is transformers' own again.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from attnfuse.compat import hf_caches
from attnfuse.hf.interrupts import with_cleanup


class Span(NamedTuple):
    """A layer's buffers. A step attends to [start, stop), and its own token is the last."""

    keys: Tensor  # [batch, KV heads, capacity, head size], contiguous
    values: Tensor
    start: int
    stop: int
    layout: tuple[Any, ...]  # the bytes of a key and of a value, then the dtypes and the sizes

    def addresses(self, position: int) -> tuple[int, int]:
        keys, values, layout = self.keys, self.values, self.layout
        return keys.data_ptr() + position * layout[0], values.data_ptr() + position * layout[1]


class _Buffers:
    """The last step saw the tokens in [start, stop)."""

    def __init__(self, keys: Tensor, values: Tensor, tokens: int) -> None:
        self.stop = keys.shape[2]
        # Under twice what is filled, and never quite full, which would need a graph of its own.
        capacity = (self.stop + tokens) * 3 // 2
        self.replace(_with_capacity(keys, capacity), _with_capacity(values, capacity), 0)
        self.copies: list[Tensor] | None = None  # once they exist, they are the layer's contents

    def replace(self, keys: Tensor, values: Tensor, start: int) -> None:
        rows = [x.shape[3] * x.element_size() for x in (keys, values)]
        layout = *rows, keys.dtype, values.dtype, *keys.shape, *values.shape
        self.keys, self.values, self.start, self.layout = keys, values, start, layout

    def filled(self, start: int) -> tuple[Tensor, Tensor]:
        return self.keys[:, :, start : self.stop], self.values[:, :, start : self.stop]

    def has_space(self, tokens: int) -> bool:
        return self.stop + tokens < self.keys.shape[2]

    def are_held_elsewhere(self) -> bool:
        return hf_caches.is_shared(self.keys) or hf_caches.is_shared(self.values)


def _contents(which: int) -> Any:
    """The property `keys` or `values`."""
    return property(
        lambda layer: layer.copies()[which],
        lambda layer, tensor: layer.copies().__setitem__(which, tensor),
    )


class _Growing(DynamicLayer):
    """The class of a layer while it grows in place."""

    buffers: _Buffers
    lock: Any  # held while a block runs, so that another thread copies only whole steps
    keys, values = _contents(0), _contents(1)

    def copies(self) -> list[Tensor]:
        if torch.compiler.is_dynamo_compiling():
            return self.copy_once()
        with self.lock, torch.inference_mode(self.buffers.keys.is_inference()):
            return self.copy_once()

    def copy_once(self) -> list[Tensor]:
        buffers = self.buffers
        if buffers.copies is None:
            seen, kept = buffers.filled(buffers.start), self.first_kept() - buffers.start
            copies = [x.clone(memory_format=torch.contiguous_format) for x in seen]
            buffers.copies = [x[:, :, kept:] for x in copies] if self.is_sliding else copies
        return buffers.copies

    def first_kept(self) -> int:
        return 0

    def advance(self, tokens: int) -> None:
        """Take in the tokens that have been written past the end. No interrupt can split it."""
        self.buffers.stop += tokens

    def reorder_cache(self, beam_idx: Any) -> None:
        buffers = self.buffers
        if buffers.copies is not None or not _may_append(self):
            return super().reorder_cache(beam_idx)
        order = beam_idx.to(buffers.keys.device)
        keys, values = buffers.keys.index_select(0, order), buffers.values.index_select(0, order)
        with self.lock:
            buffers.replace(keys, values, self.first_kept())
        return None

    def get_seq_length(self) -> int:
        if self.is_sliding or self.buffers.copies is not None:
            return super().get_seq_length()
        return self.buffers.stop

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        buffers, tokens = self.buffers, key_states.shape[-2]
        if not (
            buffers.copies is None
            and _may_append(self)
            and _fits(key_states, buffers.keys, tokens)
            and _fits(value_states, buffers.values, tokens)
            and buffers.has_space(tokens)
        ):
            return super().update(key_states, value_states, *args, **kwargs)
        stop = buffers.stop
        buffers.keys[:, :, stop : stop + tokens] = key_states
        buffers.values[:, :, stop : stop + tokens] = value_states
        self.advance(tokens)
        return buffers.filled(buffers.start)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _restore(self)
        return self.__reduce_ex__(protocol)


class _GrowingWindow(_Growing, DynamicSlidingWindowLayer):
    cumulative_length: int

    def first_kept(self) -> int:
        return torch.sym_max(self.buffers.start, self.buffers.stop - self.sliding_window + 1)

    def advance(self, tokens: int) -> None:
        buffers, length = self.buffers, self.cumulative_length + tokens
        span = self.first_kept(), buffers.stop + tokens
        self.cumulative_length, (buffers.start, buffers.stop) = length, span


_GROWING: dict[type, type] = {DynamicLayer: _Growing, DynamicSlidingWindowLayer: _GrowingWindow}
_STOCK = {growing: stock for stock, growing in _GROWING.items()}


class Generation:
    """The layers that one call of `generate` has met."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # Weak, so that a cache which nobody gets back is freed and not copied.
        self.may_grow: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def before_block(self, layer: Any, tokens: int) -> None:
        if type(layer) in _GROWING:
            # Its first call runs as in stock, which shows whether anyone keeps its tensors.
            if self.may_grow.get(layer) and _suits(layer):
                self.may_grow[layer] = self._begin(layer, tokens)
            self.may_grow.setdefault(layer, True)
        elif type(layer) in _STOCK and layer.lock is self.lock:
            buffers = layer.buffers
            if buffers.copies is not None or not _is_writable(buffers.keys):
                self._give_up(layer)
            elif not buffers.has_space(tokens):
                keys, values = buffers.filled(buffers.start)
                layer.buffers = _Buffers(keys, values, tokens)

    def next_span(self, layer: Any) -> Span | None:
        """Where a replay is to put one more token. None unless the layer grows in place."""
        self.before_block(layer, 1)
        is_ours = type(layer) in _STOCK and layer.lock is self.lock
        if not is_ours or "update" in vars(layer) or not _may_append(layer):
            return None
        buffers = layer.buffers
        return Span(
            buffers.keys, buffers.values, layer.first_kept(), buffers.stop + 1, buffers.layout
        )

    def after_block(self, layer: Any) -> None:
        """A hook or an attention function may have kept what `update` returned."""
        if type(layer) in _STOCK and layer.buffers.are_held_elsewhere():
            self._give_up(layer)

    def end(self) -> None:
        for layer in list(self.may_grow):
            _restore(layer)

    def _begin(self, layer: Any, tokens: int) -> bool:
        old = [weakref.ref(x.untyped_storage()) for x in (layer.keys, layer.values)]
        vars(layer).update(buffers=_Buffers(layer.keys, layer.values, tokens), lock=self.lock)
        layer.__class__ = _GROWING[type(layer)]
        vars(layer).update(keys=None, values=None)
        if any(storage() is not None for storage in old):
            _restore(layer)
        return type(layer) in _STOCK

    def _give_up(self, layer: Any) -> None:
        """For good, or each step might copy twice where stock copies once."""
        self.may_grow[layer] = False
        _restore(layer)


class _Current(threading.local):
    generation: Generation | None = None


current = _Current()


def while_generating(generate: Callable[[], Any]) -> Any:
    outer, generation = current.generation, Generation()

    def run() -> Any:
        current.generation = generation
        return generate()

    def end() -> None:
        current.generation = outer
        generation.end()

    return with_cleanup(run, end)


def is_dynamic(layer: Any) -> bool:
    return type(layer) in _GROWING or type(layer) in _STOCK


def _restore(layer: Any) -> None:
    """Make it transformers' own. The layer is usable after each line, and a repeat does no harm."""
    if type(layer) in _STOCK:
        vars(layer).update(keys=layer.keys, values=layer.values)
        layer.__class__ = _STOCK[type(layer)]
    if type(vars(layer).get("buffers")) is _Buffers:
        vars(layer).pop("lock", None)
        del layer.buffers


def _suits(layer: Any) -> bool:
    keys, values = layer.keys, layer.values
    # Someone may have put in an `update` of their own, which a growing layer would pass by.
    code = getattr(type(layer).update, "__code__", None)
    return (
        "update" not in vars(layer)
        and getattr(code, "co_filename", None) == cache_utils.__file__
        and type(keys) is type(values) is Tensor
        and keys.ndim == values.ndim == 4
        and keys.shape[2] == values.shape[2] > 0
        and getattr(layer, "sliding_window", 2) > 1
        and _may_append(layer)
    )


def _may_append(layer: Any) -> bool:
    """A sliding layer that records its past keeps more than its window."""
    return not torch.is_grad_enabled() and not getattr(layer, "record_past", False)


def _is_writable(buffer: Tensor) -> bool:
    return buffer.is_inference() == torch.is_inference_mode_enabled()


def _with_capacity(filled: Tensor, capacity: int) -> Tensor:
    batch, heads, length, size = filled.shape
    # Zeros, so that a view which a hook keeps never holds what the memory held before.
    buffer = filled.new_zeros(batch, heads, capacity, size)
    buffer[:, :, :length] = filled
    return buffer


def _fits(new: Tensor, buffer: Tensor, tokens: int) -> bool:
    """Assignment would broadcast and cast where `cat` refuses and promotes."""
    shape = (buffer.shape[0], buffer.shape[1], tokens, buffer.shape[3])
    return new.shape == shape and new.dtype == buffer.dtype and new.device == buffer.device
