"""What the layers need to know about a batch, handed over outside the compiled graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat.autograd import version
from attnfuse.runtime import library
from attnfuse.serving.checks import invalid

Callback = Callable[[str, Any], None]  # takes a layer's name and its cache
# Fields of vLLM's metadata that change the result, and that the layers do not follow.
_UNSUPPORTED = {
    "mm_prefix_query_range_tensor": "give the ranges as mm_prefix_range",
    "mm_req_doc_ranges": "give the ranges as mm_prefix_range",
    "rswa_prefix_lens": "the layers have no reference sliding window",
    "rswa_window": "the layers have no reference sliding window",
    "rswa_window_tensor": "the layers have no reference sliding window",
    "tree_attn_bias": "give a tree to the varlen op, as tree_mask",
    "dynamic_causal": "a layer's batch is causal or not as a whole",
    "dcp_context_kv_lens": "the layers have no context parallelism",
    "dcp_local_seq_lens": "the layers have no context parallelism",
}


@dataclass
class AttentionMetadata:
    """One batch. Any object with these of vLLM's field names will do in its place."""

    query_start_loc: Tensor  # [sequences + 1], cumulative
    seq_lens: Tensor | None = None  # [sequences], with this step's tokens
    block_table: Tensor | None = None  # [sequences, pages]
    max_query_len: int | None = None
    max_seq_len: int | None = None
    slot_mapping: Tensor | None = None  # [tokens]
    causal: bool = True
    # The first and last position of each range that attends both ways: by sequence, or as a
    # tensor [sequences, ranges, 2] padded with zeros.
    mm_prefix_range: Mapping[int, list[tuple[int, int]]] | None = None
    mm_prefix_range_tensor: Tensor | None = None


@dataclass
class ForwardContext:
    attn_metadata: Any
    slot_mapping: Tensor | Mapping[str, Tensor] | None = None
    before_read: Callback | None = None
    after_write: Callback | None = None
    # What `remembered` keeps.
    shared: dict[tuple[Any, ...], Any] = field(default_factory=dict, repr=False)
    # The layers that `before_read` has been called for, and that have yet to attend.
    loaded: set[str] = field(default_factory=set, repr=False)
    # For each layer that has calibrated and has yet to attend: the scales that it had before.
    scales_before: dict[str, list[Tensor]] = field(default_factory=dict, repr=False)
    # For `advancing`: a graph's written inputs, and by layer the metadata and slots as it has them.
    watched: list[Tensor] = field(default_factory=list, repr=False)
    shown: dict[str, tuple[Any, Tensor | None]] = field(default_factory=dict, repr=False)

    def remembered(
        self, key: tuple[Any, ...], sources: Sequence[Tensor], work_out: Callable[[], Any]
    ) -> Any:
        """Cache `work_out()` for all the layers, until one of the source tensors changes."""
        known = self.shared.get(key)
        if known is None or not all(map(_is_unchanged, sources, known[0])):
            known = self.shared[key] = [_snapshot(source) for source in sources], work_out()
        return known[1]

    def metadata_for(self, layer_name: str) -> Any:
        if layer_name in self.shown:
            return self.shown[layer_name][0]
        metadata = self.attn_metadata
        if isinstance(metadata, Mapping):
            if layer_name not in metadata:
                raise invalid("attn_metadata", f"has no entry for the layer {layer_name!r}")
            return metadata[layer_name]
        return metadata

    def slots_for(self, layer_name: str) -> Tensor | None:
        if layer_name in self.shown:
            return self.shown[layer_name][1]
        slots = self.slot_mapping
        own = slots.get(layer_name) if isinstance(slots, Mapping) else slots
        return getattr(self.metadata_for(layer_name), "slot_mapping", None) if own is None else own


def _snapshot(tensor: Tensor) -> tuple[Tensor, int | None]:
    return tensor.clone() if tensor.is_cpu else tensor, version(tensor)


def _is_unchanged(tensor: Tensor, snapshot: tuple[Tensor, int | None]) -> bool:
    """On a CPU by contents, as NumPy's edits leave the version. On a GPU by version alone."""
    earlier, earlier_version = snapshot
    if tensor.is_cpu and earlier.is_cpu:
        return tensor.dtype == earlier.dtype and torch.equal(tensor, earlier)
    return tensor is earlier and earlier_version is not None and version(tensor) == earlier_version


_current: ContextVar[ForwardContext | None] = ContextVar("forward_context", default=None)


@contextmanager
def set_forward_context(
    attn_metadata: Any,
    slot_mapping: Tensor | Mapping[str, Tensor] | None = None,
    *,
    before_read: Callback | None = None,
    after_write: Callback | None = None,
) -> Iterator[ForwardContext]:
    """Describe the batch of one forward pass, for all the layers or by layer name.

    With no metadata, as in a run that measures memory, layers give zeros and do not calibrate.
    """
    for slots in slot_mapping.values() if isinstance(slot_mapping, Mapping) else [slot_mapping]:
        if slots is not None and not isinstance(slots, Tensor):
            problem = f"must be a tensor or a dict of them, not {type(slots).__name__}"
            raise invalid("slot_mapping", f"{problem}: unlike vLLM's, this call takes no config")
    context = ForwardContext(attn_metadata, slot_mapping, before_read, after_write)
    token = _current.set(context)
    try:
        yield context
    finally:
        _current.reset(token)


def has_forward_context() -> bool:
    return _current.get() is not None


def get_forward_context() -> ForwardContext:
    context = _current.get()
    if context is None:
        raise RuntimeError("attnfuse: no forward context: call layers inside set_forward_context")
    return context


def define_on_context(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # A CUDA graph would replay the batch that it was recorded with.
    op = library.define(schema, run, fake, torch.Tag.cudagraph_unsafe)
    library.library.impl(op, torch.library.fallthrough_kernel, "Autograd")  # inference only
    return op


def refuse_unsupported(metadata: Any) -> None:
    for name, reason in _UNSUPPORTED.items():
        found = getattr(metadata, name, None)
        if found is not None and (isinstance(found, Tensor) or found):
            raise invalid(name, f"is not supported in the metadata: {reason}")
    if isinstance(causal := getattr(metadata, "causal", True), Tensor) and causal.numel() != 1:
        raise invalid("causal", f"cannot be a tensor: {_UNSUPPORTED['dynamic_causal']}")


def required(metadata: Any, name: str) -> Tensor:
    found = getattr(metadata, name, None)
    if found is None:
        found = getattr(metadata, f"{name}_tensor", None)  # vLLM's block_table_tensor
    if not isinstance(found, Tensor):
        raise invalid(name, "must be a tensor in the forward context's metadata")
    return found


def bound(metadata: Any, name: str, default: int) -> int:
    found = getattr(metadata, name, None)
    return default if found is None else int(found)
