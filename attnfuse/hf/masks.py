"""The masks of `attn_implementation="attnfuse"`, built only if a model computes on them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from attnfuse.compat import dispatch
from attnfuse.hf import conditions
from attnfuse.ir.program import FLOAT_DTYPES
from attnfuse.ir.work import kind_of_work
from attnfuse.runtime import choices

_METADATA = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")
}


class Recipe:
    """The arguments from which transformers builds its eager attention's mask."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments

    def build(self) -> Tensor:
        return masking_utils.eager_mask(**self.arguments)


class LazyMask(Tensor):
    """To a model it is eager attention's additive mask. To the kernels it is a condition."""

    recipe: Recipe
    condition: conditions.Condition
    is_open: bool  # every query sees every key
    built: Tensor | None  # once it exists the model may write to it, so it is what counts

    def tensor(self) -> Tensor:
        if self.built is None:
            self.built = self.recipe.build()
        return self.built

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _METADATA:
            return super().__torch_function__(function, types, args, kwargs)
        if not kwargs and _changes_nothing(function, *args):
            return args[0]
        args, kwargs = dispatch.tree_map_only(cls, cls.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _changes_nothing(function: Any, mask: Any = None, *rest: Any) -> bool:
    if function is Tensor.to:
        return all(isinstance(x, torch.device) and x == mask.device for x in rest)
    return function in (Tensor.contiguous, Tensor.detach) and not rest


@torch.compiler.assume_constant_result
def prefers_sdpa(device: torch.device, dtype: torch.dtype, work: Any) -> bool:
    """Whether plain or causal attention goes to PyTorch's own kernel."""
    is_served = dtype in FLOAT_DTYPES
    return is_served and not choices.choose(choices.preference(), device, dtype, work).is_ours


def make(**arguments: Any) -> Tensor | None:
    """The mask interface. Older releases give the queries by their `cache_position`."""
    positions: Any = arguments.get("cache_position")
    queries = arguments["q_length"] if "q_length" in arguments else positions.shape[0]
    is_traced = torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()
    device = torch.device(arguments.get("device", "cpu") if positions is None else positions.device)
    dtype, keys = arguments.get("dtype", torch.float32), arguments["kv_length"]
    work = kind_of_work(trains=False, queries=queries, keys=keys, value_size=0, masks_rows=True)
    # On a GPU, looking at a mask makes the host wait. That pays if SDPA can then go without it.
    may_look = not is_traced and (device.type == "cpu" or prefers_sdpa(device, dtype, work))
    if is_traced or queries == 1:  # one row is no larger than the padding that it is made from
        mask = Recipe(arguments | {"allow_is_bidirectional_skip": False}).build()
        # As with SDPA, a row that hides nothing is left out, so that no layer has to read it.
        may_skip = may_look and arguments.get("allow_is_causal_skip") and mask is not None
        return None if may_skip and not mask.any() else mask
    # It may be built later, and by then a static cache has moved its position in place.
    kept: dict[str, Any] = {
        name: x.clone() if isinstance(x, Tensor) else x for name, x in arguments.items()
    }
    recipe = Recipe(kept | {"allow_is_bidirectional_skip": False})
    first_key = kept.get("kv_offset", 0)
    function = kept.get("mask_function", masking_utils.causal_mask_function)
    if (padding := kept.get("attention_mask")) is not None:
        padding = torch.nn.functional.pad(
            padding, (0, max(first_key + keys - padding.shape[-1], 0))
        )
        if not (may_look and padding.all()):
            function = masking_utils.and_masks(
                function, masking_utils.padding_mask_function(padding)
            )
    is_square = function is masking_utils.causal_mask_function and (first_key, keys) == (0, queries)
    if is_square and kept.get("allow_is_causal_skip") and prefers_sdpa(device, dtype, work):
        return None  # as many keys as queries, so the first query is the first token
    first_query = kept.get("q_offset", 0) if "q_length" in kept else positions
    try:
        condition = conditions.read(function, first_query, first_key)
    except Exception:  # whatever the function does, transformers can run it on tensors
        return recipe.build()
    if any(tensor.device.type != device.type for tensor in condition.tensors.values()):
        return recipe.build()
    # NaN, so that anything which read the storage behind the mask's back would not go unnoticed.
    nothing = torch.full((), math.nan, dtype=dtype, device=device)
    lazy = nothing.expand(kept["batch_size"], 1, queries, keys).as_subclass(LazyMask)
    lazy.recipe, lazy.condition, lazy.built = recipe, condition, None
    lazy.is_open = function is getattr(masking_utils, "bidirectional_mask_function", None)
    return lazy


def hides_nothing(mask: Tensor | None) -> bool:
    return mask is None or (isinstance(mask, LazyMask) and mask.built is None and mask.is_open)


def deferred(value: Any) -> Any:
    """A compiled block takes the recipe and builds from it, which the backend then fuses away."""
    if type(value) is LazyMask:
        return value.recipe if value.built is None else value.built
    return value


def built(value: Any) -> Any:
    return value.build() if isinstance(value, Recipe) else value


def replaced(
    args: Sequence[Any], kwargs: Mapping[str, Any], change: Callable[[Any], Any]
) -> tuple[list[Any], dict[str, Any]]:
    return [change(x) for x in args], {name: change(x) for name, x in kwargs.items()}
