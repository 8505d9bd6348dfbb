"""Showing a block its own layer of the cache, so that its compiled code fits every layer.

Dynamo guards `cache.layers[self.layer_idx]` on the index, and would compile each layer anew. For
the length of a block's call, `layers` becomes an object that answers `own if index == own_index`.
Both numbers are symbolic, so the guard says only that they are equal. A block that asks for another
layer gets that layer, and a graph of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache

from attnfuse.hf import growth, pages
from attnfuse.hf.interrupts import with_cleanup

_CACHES = (Cache, pages.Step)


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


class _Focus:
    """One cache. `leave` undoes as much of `enter` as has run, and a repeat does no harm."""

    def __init__(self, cache: Any, index: int, may_grow: bool) -> None:
        self.cache, self.index, self.layers = cache, index, cache.layers
        self.may_grow = may_grow and not getattr(cache, "offloading", False)
        self.added: Any = None
        self.shown: Any = None
        self.view: _Layers | None = None

    def enter(self, generation: growth.Generation | None, tokens: int) -> None:
        cache, index, layers = self.cache, self.index, self.layers
        # A subclass may count its layers for ends of its own.
        make = cache.layer_class_to_replicate if type(cache) is DynamicCache else None
        if make is not None and index == len(layers):  # as `update` would, after asking how many
            self.added = make()
            layers.append(self.added)
        if 0 <= index < len(layers):
            self.shown = layers[index]
            if generation is not None and self.may_grow and tokens > 0:
                generation.before_block(self.shown, tokens)
            self.view = _Layers(layers, index, self.shown)
            cache.layers = self.view

    def leave(self, generation: growth.Generation | None) -> None:
        layers, view = self.layers, self.view
        if view is not None:
            if self.cache.layers is view:
                self.cache.layers = layers
            if view.own is not self.shown:
                layers[self.index] = view.own
            if generation is not None:
                generation.after_block(self.shown)
        if layers and layers[-1] is self.added and not self.added.is_initialized:
            layers.pop()


class _FlagFocus:
    """The same for the flags of an encoder-decoder's cache."""

    def __init__(self, cache: Any, index: int) -> None:
        self.cache, flags = cache, cache.is_updated
        self.view = _Flags(flags, index, flags.get(index, False))

    def enter(self, generation: growth.Generation | None, tokens: int) -> None:
        self.cache.is_updated = self.view

    def leave(self, generation: growth.Generation | None) -> None:
        view = self.view
        self.cache.is_updated = view.entries
        if view.own or view.own_index in view.entries:
            view.entries[view.own_index] = view.own


def call(block: Callable[[], Any], arguments: Sequence[Any], index: int) -> Any:
    """Run `block` with each cache among its arguments focused on the layer `index`."""
    caches = {id(value): value for value in arguments if isinstance(value, _CACHES)}
    if not caches:
        return block()
    first = next((value for value in arguments if isinstance(value, Tensor)), None)
    tokens = first.shape[-2] if first is not None and first.ndim > 1 else 0
    focuses = [focus for cache in caches.values() for focus in _focuses(cache, index)]
    generation = growth.current.generation

    def run() -> Any:
        for focus in focuses:
            focus.enter(generation, tokens)
        return block()

    def leave() -> None:
        for focus in focuses:
            focus.leave(generation)

    with nullcontext() if generation is None else generation.lock:
        return with_cleanup(run, leave)


def has_no_past(arguments: Sequence[Any], index: int) -> bool:
    """Whether no cache among a block's arguments holds tokens for the layer `index`."""
    return all(
        _has_layers(cache)
        and not any(getattr(x, "is_initialized", True) for x in cache.layers[index : index + 1])
        for cache in arguments
        if isinstance(cache, _CACHES)
    )


def _focuses(cache: Any, index: int) -> list[_Focus | _FlagFocus]:
    """None for a cache that keeps no list of layers."""
    if isinstance(cache, EncoderDecoderCache):
        own, cross = cache.self_attention_cache, cache.cross_attention_cache
        if not (_has_layers(own) and _has_layers(cross)):
            return []
        return [_Focus(own, index, True), _Focus(cross, index, False), _FlagFocus(cache, index)]
    return [_Focus(cache, index, not isinstance(cache, pages.Step))] if _has_layers(cache) else []


def _has_layers(cache: Any) -> bool:
    return type(vars(cache).get("layers")) is list
