"""Showing a block its own layer of the cache, so that its compiled code fits every layer.

Dynamo guards `cache.layers[self.layer_idx]` on the index, and would compile each layer anew. For
the length of a block's call, `layers` becomes an object that answers `own if index == own_index`.
Both numbers are symbolic, so the guard says only that they are equal. A block that asks for another
layer gets that layer, and a graph of its own.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from transformers import Cache, DynamicCache, EncoderDecoderCache

from attnfuse.hf import growth


class _Entries:
    """A list of layers, or a dict by layer, with one entry set apart."""

    def __init__(self, entries: Any, index: int, own: Any) -> None:
        self.entries, self.own_index, self.own, self.length = entries, index, own, len(entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(self.length)[index]]
        position = index + self.length if index < 0 else index
        return self.own if position == self.own_index else self.entries[index]

    def __setitem__(self, index: int, value: Any) -> None:
        if index == self.own_index:
            self.own = value
        else:
            self.entries[index] = value

    def __len__(self) -> int:
        return self.length


class _Layers(_Entries):
    def __iter__(self) -> Iterator[Any]:
        return iter([self[index] for index in range(self.length)])

    def append(self, layer: Any) -> None:
        self.entries.append(layer)
        self.length += 1


class _Flags(_Entries):
    def __contains__(self, index: int) -> bool:
        return index == self.own_index or index in self.entries

    def get(self, index: int, default: Any = None) -> Any:
        return self.own if index == self.own_index else self.entries.get(index, default)


class Focus:
    """`with Focus(cache, index, tokens):` around the call of a block on that many new tokens."""

    def __init__(self, cache: Any, index: int, tokens: int, may_grow: bool = True) -> None:
        self.cache, self.index, self.tokens, self.may_grow = cache, index, tokens, may_grow

    def __enter__(self) -> None:
        cache, index = self.cache, self.index
        self.layers = layers = cache.layers
        # A subclass may count its layers for ends of its own.
        make = cache.layer_class_to_replicate if type(cache) is DynamicCache else None
        self.is_added = make is not None and index == len(layers)
        if make is not None and self.is_added:  # `update` would, but only after asking how many
            layers.append(make())
        self.shown = None
        if 0 <= index < len(layers):
            grows = self.may_grow and not getattr(cache, "offloading", False)
            self.shown = growth.stand_in(layers[index], self.tokens) if grows else layers[index]
            cache.layers = self.view = _Layers(layers, index, self.shown)

    def __exit__(self, *error: object) -> None:
        if self.shown is None:
            return
        layers = self.layers
        if self.cache.layers is self.view:
            self.cache.layers = layers
        if self.view.own is not self.shown:
            layers[self.index] = self.view.own
        elif self.may_grow:
            growth.settle(layers[self.index], self.shown)
        if self.is_added and not layers[-1].is_initialized:
            layers.pop()


class PairFocus:
    """The same for the two caches of an encoder-decoder, and its flags."""

    def __init__(self, cache: Any, index: int, tokens: int) -> None:
        self.cache, self.index = cache, index
        self.parts = (
            Focus(cache.self_attention_cache, index, tokens),
            Focus(cache.cross_attention_cache, index, tokens, may_grow=False),
        )

    def __enter__(self) -> None:
        for part in self.parts:
            part.__enter__()
        flags = self.cache.is_updated
        self.view = self.cache.is_updated = _Flags(flags, self.index, flags.get(self.index, False))

    def __exit__(self, *error: object) -> None:
        flags = self.cache.is_updated = self.view.entries
        if self.view.own or self.index in flags:
            flags[self.index] = self.view.own
        for part in self.parts:
            part.__exit__()


def on(cache: Cache, index: int, tokens: int) -> AbstractContextManager[None]:
    """It does nothing to a cache that keeps no list of layers."""
    if isinstance(cache, EncoderDecoderCache):
        parts = (cache.self_attention_cache, cache.cross_attention_cache)
        return PairFocus(cache, index, tokens) if all(map(_has_layers, parts)) else nullcontext()
    return Focus(cache, index, tokens) if _has_layers(cache) else nullcontext()


def _has_layers(cache: Any) -> bool:
    return type(vars(cache).get("layers")) is list
