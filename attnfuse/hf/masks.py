"""The masks of `attn_implementation="attnfuse"`, built only if something computes on them.

A mask is never left out, because nothing says which code will read it. To a model's own code it is
eager attention's tensor. Only attnfuse's attention function looks behind that.
"""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import masking_utils

from attnfuse.compat import dispatch, hf_masks, hf_transforms
from attnfuse.hf import conditions, routes

# "open": every query sees every key. "causal": query i sees the keys 0 to i.
Pattern = Literal["open", "causal"]

_METADATA = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point} | {
    getattr(Tensor, name).__get__
    for name in ("shape", "ndim", "dtype", "device", "requires_grad", "grad")
}
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]


class Recipe:
    """The arguments from which transformers builds a mask, and what is known of it unbuilt."""

    def __init__(self, arguments: dict[str, Any], shape: tuple[int, ...]) -> None:
        self.arguments, self.shape = arguments, shape
        self.pattern: Pattern | None = None
        self.condition: conditions.Condition | None = None  # where there is no pattern
        self.built: Tensor | None = None  # the model may write to it, so it is then what counts
        self.built_for_sdpa: Tensor | None = None
        self.early_readers: set[int] = set()  # the layers that met it before it was built

    def as_met_by(self, reader: object) -> "Recipe":
        """Checkpointing must recompute a layer as it first ran, though the mask was built since."""
        if torch.compiler.is_dynamo_compiling():
            return self
        if self.built is None:
            self.early_readers.add(id(reader))
        elif id(reader) in self.early_readers and hf_transforms.is_in_backward():
            earlier = copy.copy(self)
            earlier.built = None
            return earlier
        return self

    def build(self) -> Tensor:
        return masking_utils.eager_mask(**self.arguments)

    def for_the_model(self) -> Tensor:
        if self.built is None:
            self.built = self.build()
        return self.built

    def for_sdpa(self) -> Tensor:
        if torch.compiler.is_dynamo_compiling():  # to keep it would cost a graph of its own
            return masking_utils.sdpa_mask(**self.arguments)
        if self.built_for_sdpa is None:
            self.built_for_sdpa = masking_utils.sdpa_mask(**self.arguments)
        return self.built_for_sdpa


class LazyMask(Tensor):
    """Any operation on it runs on eager attention's additive mask."""

    recipe: Recipe

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if function in _METADATA or hf_transforms.is_inspected_by_dynamo():
                return super().__torch_function__(function, types, args, kwargs)
            if not kwargs and _changes_nothing(function, *args):
                return args[0]
            if function == _SET_REQUIRES_GRAD and not args[1]:  # as reentrant checkpointing does
                return None
        return _run_on_built(function, types, args, kwargs)


def _run_on_built(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    args, kwargs = dispatch.tree_map(_for_the_model, (args, kwargs or {}))
    return function(*args, **kwargs)


def _for_the_model(value: Any) -> Any:
    return value.recipe.for_the_model() if isinstance(value, LazyMask) else value


def _changes_nothing(function: Any, mask: Any = None, *rest: Any) -> bool:
    if function is Tensor.to:
        return all(isinstance(x, torch.device) and x == mask.device for x in rest)
    return function in (Tensor.contiguous, Tensor.detach) and not rest


def make(**given: Any) -> Tensor:
    """The mask interface. Older releases give the queries by their `cache_position`."""
    arguments = given | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    if torch.compiler.is_compiling() or hf_transforms.active():
        return masking_utils.eager_mask(**arguments)
    positions: Any = given.get("cache_position")
    queries = given["q_length"] if "q_length" in given else positions.shape[0]
    device = torch.device(given.get("device", "cpu") if positions is None else positions.device)
    dtype = given.get("dtype", torch.float32)
    # It may be built later, and by then a static cache has moved its position in place.
    kept = {name: x.clone() if isinstance(x, Tensor) else x for name, x in arguments.items()}
    recipe = Recipe(kept, (given["batch_size"], 1, queries, given["kv_length"]))
    may_look = _may_look(given, device, dtype, queries)
    if queries == 1:  # one row is no larger than the padding that it is made from
        row = recipe.build()
        if not (may_look and not row.any()):
            return row
        recipe.pattern = "open"
    elif not _describe(recipe, given, may_look, device):
        return recipe.build()
    return _lazy(recipe, dtype, device)


def _lazy(recipe: Recipe, dtype: torch.dtype, device: torch.device) -> LazyMask:
    # NaN, so that native code which read its storage directly would not go unnoticed.
    nothing = torch.full((), math.nan, dtype=dtype, device=device)
    lazy = hf_masks.stand_in(nothing.expand(recipe.shape), LazyMask, _run_on_built)
    lazy.recipe = recipe
    return lazy


def _may_look(given: dict[str, Any], device: torch.device, dtype: Any, queries: int) -> bool:
    """On a GPU, reading a mask makes the host wait. That pays if SDPA can then go without it."""
    if device.type == "meta" or not dispatch.are_plain(dispatch.tensors_in(list(given.values()))):
        return False
    if device.type == "cpu":
        return True
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False
    may_skip = given.get("allow_is_causal_skip") or given.get("allow_is_bidirectional_skip")
    return bool(may_skip) and routes.masks_go_to_sdpa(device, dtype, queries)


def _describe(recipe: Recipe, given: dict[str, Any], may_look: bool, device: torch.device) -> bool:
    """Find the pattern or the condition of a prompt's mask. False if it has neither."""
    kept, (_, _, queries, keys) = recipe.arguments, recipe.shape
    first_query = kept.get("q_offset", 0) if "q_length" in kept else kept["cache_position"]
    first_key, padding = kept.get("kv_offset", 0), kept.get("attention_mask")
    function = kept.get("mask_function", masking_utils.causal_mask_function)
    if padding is not None:
        missing = max(first_key + keys - padding.shape[-1], 0)
        padding = torch.nn.functional.pad(padding, (0, missing))

    def has_no_padding(count: int) -> bool:
        return padding is None or (may_look and bool(padding[:, first_key:][:, :count].all()))

    # The flag says that the function is causal, but for a window or chunks of `local_size`.
    is_causal = function is masking_utils.causal_mask_function or (
        given.get("allow_is_causal_skip") and keys < (given.get("local_size") or 0)
    )
    if is_causal and first_key == 0 and _is_zero(first_query, may_look) and has_no_padding(queries):
        recipe.pattern = "causal"
        return True
    if not has_no_padding(keys):
        function = masking_utils.and_masks(function, masking_utils.padding_mask_function(padding))
    elif function is getattr(masking_utils, "bidirectional_mask_function", None) or (
        given.get("allow_is_bidirectional_skip") and keys < (given.get("local_size") or 0)
    ):
        recipe.pattern = "open"
        return True
    try:
        recipe.condition = conditions.read(function, first_query, first_key)
    except Exception:  # whatever the function does, transformers can run it on tensors
        return False
    return all(tensor.device.type == device.type for tensor in recipe.condition.tensors.values())


def _is_zero(first_query: int | Tensor, may_look: bool) -> bool:
    """A vector holds the positions of all the queries."""
    if not isinstance(first_query, Tensor):
        return first_query == 0
    counted = torch.arange(first_query.numel(), device=first_query.device)
    return may_look and bool((first_query == counted).all())


def opened(
    mask: Tensor | None, reader: object, query: Tensor, key: Tensor
) -> Recipe | Tensor | None:
    """The recipe if that still says all about this call's mask, or else the mask as a tensor."""
    if not isinstance(mask, LazyMask):
        return mask
    recipe = mask.recipe.as_met_by(reader)
    if recipe.built is None and recipe.shape == (query.shape[0], 1, query.shape[-2], key.shape[-2]):
        return recipe
    return recipe.for_the_model()


def for_a_step(mask: LazyMask) -> Tensor | None:
    """None if it hides nothing."""
    recipe = mask.recipe
    return None if recipe.built is None and recipe.pattern == "open" else recipe.for_the_model()


def deferred(value: Any, reader: object, prefer: str | None) -> Any:
    """What a block that `enable` compiled takes in place of a mask."""
    if type(value) is not LazyMask:
        return value
    recipe = value.recipe.as_met_by(reader)
    if recipe.built is not None:
        return recipe.built
    if recipe is not value.recipe:
        value = _lazy(recipe, value.dtype, value.device)
    if not routes.masks_go_to_sdpa(value.device, value.dtype, recipe.shape[2], prefer):
        return value if recipe.shape[2] == 1 else recipe  # the backend fuses the building away
    return value if recipe.pattern else recipe.for_the_model()  # once for all the layers


def built(value: Any) -> Any:
    return value.build() if isinstance(value, Recipe) else value


def replaced(
    args: Sequence[Any], kwargs: Mapping[str, Any], change: Callable[[Any], Any]
) -> tuple[list[Any], dict[str, Any]]:
    return [change(x) for x in args], {name: change(x) for name, x in kwargs.items()}
