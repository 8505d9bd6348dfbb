"""A stand-in for transformers' paged cache during one step, which Dynamo can trace.

All the layers' pages lie in one allocation. The ops are given that whole, as rows of equal length,
because a compiler copies a pool that is written through views.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.generation.continuous_batching import PagedAttentionCache

from attnfuse.compat.hf_models import token_views
from attnfuse.hf import programs
from attnfuse.runtime import ops


@dataclass(frozen=True)
class _Group:
    """The layers that share an allocator, and so their indices."""

    layer_type: str
    slot_rows: int  # from one token's slot to the next
    window: int | None


class _Pool:
    """Where each layer lies. It holds no view of the memory, which the cache may release."""

    def __init__(self, cache: PagedAttentionCache) -> None:
        views = {
            layer: token_views(owner, layer) for layer, owner in cache.layer_to_allocator.items()
        }
        parts = [view for pair in views.values() for view in pair]
        width = math.gcd(
            *(n for v in parts for n in (v.shape[-1], v.stride(0), v.storage_offset()))
        )
        self.width, self.dtype = width, parts[0].dtype
        self.layers: list[Any] = [None] * (max(views) + 1)
        for layer, owner in cache.layer_to_allocator.items():
            starts = [view.storage_offset() // width for view in views[layer]]
            self.layers[layer] = _Layer(owner.index, torch.tensor(starts, device=parts[0].device))
        self.groups = {
            owner.index: _Group(
                owner.layer_type,
                views[layer][0].stride(0) // width,
                getattr(owner, "sliding_window", None),
            )
            for layer, owner in cache.layer_to_allocator.items()
        }


@dataclass
class _Layer:
    group: int
    starts: Tensor | None = None  # the first rows of this layer's keys and values
    gathered: tuple[Tensor, Tensor] | None = None  # what `update` returned
    unwritten: tuple[Tensor, Tensor] | None = None


class Step(PagedAttentionCache):
    def __init__(self, cache: PagedAttentionCache, schedule: dict[str, Any]) -> None:
        if not hasattr(cache, "attnfuse_pool"):
            cache.attnfuse_pool = _Pool(cache)
        self.pool: _Pool = cache.attnfuse_pool
        flat, width = cache.cache_tensor.view(self.pool.dtype), self.pool.width
        self.rows = flat[: len(flat) // width * width].view(-1, width).detach()
        self.layers = self.pool.layers
        self.query_starts = schedule["cu_seq_lens_q"].clone()
        self.longest_query = _as_size(schedule["max_length_q"])
        self.key_starts, self.longest_key, self.reads, self.writes = {}, {}, {}, {}
        for n, group in self.pool.groups.items():
            self.key_starts[n] = schedule["cu_seq_lens_k"][group.layer_type].clone()
            self.longest_key[n] = _as_size(schedule["max_length_k"][group.layer_type])
            reads, writes = schedule["read_index"][n], schedule["write_index"][n]
            # With nothing cached yet, the keys are the new tokens.
            self.reads[n] = (reads if len(reads) else writes).clone()
            self.writes[n] = writes.clone()

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """Returns gathered copies, which are never computed if they go straight to `attend`."""
        place = self.layers[layer_idx]
        layer = _Layer(operator.index(place.group), place.starts)
        new = (key_states[0].transpose(0, 1), value_states[0].transpose(0, 1))
        if self.pool.groups[layer.group].window is None:
            self._write(layer, new)
        else:  # a ring: the new tokens would overwrite keys that they attend to
            layer.unwritten = new
        layer.gathered = (self._gather(layer, new, 0), self._gather(layer, new, 1))
        kwargs["attnfuse_layer"] = layer
        return layer.gathered

    def sharer(self, module: nn.Module) -> _Layer:
        """A layer that attends to the keys and values of an earlier one."""
        kinds = getattr(module.config, "layer_types", None)
        for n, group in self.pool.groups.items():
            if kinds is None or kinds[module.layer_idx] == group.layer_type:
                return _Layer(n)
        raise RuntimeError(f"attnfuse: no cache serves layer {module.layer_idx}")

    def attend(
        self,
        layer: _Layer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        soft_cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        n, rows = layer.group, self.rows
        group = self.pool.groups[n]
        tensors = {"q": query[0].transpose(0, 1), "cu_q": self.query_starts}
        tensors["cu_k"] = self.key_starts[n]
        if layer.gathered is not None and key is layer.gathered[0] and value is layer.gathered[1]:
            tensors |= {"pool": rows, "starts": layer.starts, "read_index": self.reads[n]}  # type: ignore[dict-item]
            if layer.unwritten is not None:
                tensors |= {"k": layer.unwritten[0], "v": layer.unwritten[1]}
        else:  # the model has changed them, as MLA does in expanding its latents
            tensors |= {"k": key[0].transpose(0, 1), "v": value[0].transpose(0, 1)}
        if sinks is not None:
            tensors["s_aux"] = sinks.flatten()
        program = programs.paged(
            tuple((name, tensor.dtype) for name, tensor in tensors.items()),
            programs.heads_of(query, key, value),
            programs.constants(rows.shape[1], group.slot_rows),
            scale,
            soft_cap,
            None if group.window is None else operator.index(group.window),
        )
        longest = [self.longest_query.shape[0] - 1, self.longest_key[n].shape[0] - 1]
        sizes = [len(self.query_starts) - 1, *longest, query.shape[2], key.shape[2], len(rows)]
        result = ops.attention(program, list(tensors.values()), sizes, None)
        if layer.unwritten is not None:
            self._write(layer, layer.unwritten)
            layer.gathered = layer.unwritten = None
        return result[None]

    def _write(self, layer: _Layer, new: tuple[Tensor, Tensor]) -> None:
        rows, index = self.rows, self.writes[layer.group]
        program = programs.update(
            (rows.dtype, new[0].dtype, new[1].dtype, index.dtype),
            (programs.constants(*new[0].shape[1:]), programs.constants(*new[1].shape[1:])),
            programs.constants(rows.shape[1], self.pool.groups[layer.group].slot_rows),
        )
        ops.kv_update(program, [rows], [*new, layer.starts, index], [len(new[0]), len(rows)])

    def _gather(self, layer: _Layer, new: tuple[Tensor, Tensor], which: int) -> Tensor:
        assert layer.starts is not None
        rows, reads, fresh = self.rows, self.reads[layer.group], new[which]
        first = reads * self.pool.groups[layer.group].slot_rows + layer.starts[which]
        span = torch.arange(fresh.shape[1] * fresh.shape[2] // rows.shape[1], device=rows.device)
        found = rows[first[:, None] + span].view(-1, *fresh.shape[1:])
        if layer.unwritten is not None:  # each sequence ends in its new tokens
            key_starts = self.key_starts[layer.group]
            place = torch.arange(len(reads), device=rows.device)
            after = torch.searchsorted(key_starts, place, right=True).clamp(max=len(key_starts) - 1)
            token = place - key_starts[after] + self.query_starts[after]
            is_new = token >= self.query_starts[after - 1]
            found = torch.where(is_new[:, None, None], fresh[token.clamp(0, len(fresh) - 1)], found)
        return found.transpose(0, 1)[None]


def has_stock_cache(kwargs: dict[str, Any]) -> bool:
    """Whether a call is a manager's dry run, or comes from a manager made before `enable`."""
    if "attnfuse_step" in kwargs:
        return not isinstance(kwargs["attnfuse_step"], Step)
    return "write_index" in kwargs


def _as_size(number: int) -> Tensor:
    """An empty tensor whose length is `number + 1`. Dynamo keeps lengths of 2 or more symbolic,
    so the steps that only decode, where `number` is 1, need no graph of their own."""
    return torch.empty(max(number, 1) + 1)
