"""`enable(model, unpad=True)`: an encoder's blocks compute only the real tokens.

Each block packs its tokens into one sequence, and puts its results back among zeros. So the code
around the blocks sees the shapes that it expects. A block learns from its own mask which tokens are
real, and therefore a checkpointed block packs in the same way when it is recomputed.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from attnfuse.compat import dispatch
from attnfuse.hf import attention, blocks, direct, masks, programs, routes
from attnfuse.hf.substitute import Preferences, Substitution
from attnfuse.runtime import ops

# The trial batch: a whole row, padding on the right, and padding in the middle.
_TRIAL = ("1111111111111", "1111111000000", "1001110111110")


class _Packing:
    def __init__(self, mask: Tensor, tokens: int) -> None:
        """`mask` is [batch, 1, queries or 1, keys]. A token that no query sees is padding."""
        self.mask, self.shape = mask, (len(mask), tokens)
        is_boolean = mask.dtype == torch.bool
        visible = mask if is_boolean else ~(mask <= torch.finfo(mask.dtype).min)
        real = visible.any(2, keepdim=True)
        is_open = visible if is_boolean else mask == 0
        self.is_only_padding = not mask.requires_grad and bool((is_open == real).all())
        self.has_first_places = bool(real[..., 0].all())
        self.index = real.flatten().nonzero()[:, 0]
        counts = real.sum((1, 2, 3))
        self.longest = int(counts.max())
        self.starts = nn.functional.pad(counts.cumsum(0), (1, 0))

    def pack(self, x: Any) -> Any:
        """Tensors with a row for each token, as rotary tables are, become [1, real tokens, ...]."""
        if type(x) is tuple:
            return tuple(map(self.pack, x))
        if isinstance(x, Cache):
            return _PaddedCache(x, self)
        if not (isinstance(x, Tensor) and x.ndim in (2, 3)):
            return x
        if x.shape[:2] not in (self.shape, (1, self.shape[1])):
            return x
        return self.gather(x.expand(*self.shape, *x.shape[2:]))

    def unpack(self, x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(self.unpack, x))
        is_packed = isinstance(x, Tensor) and x.ndim == 3 and x.shape[:2] == (1, len(self.index))
        return self.scatter(x) if is_packed else x

    def gather(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.index)[None]

    def scatter(self, x: Tensor) -> Tensor:
        zeros = x.new_zeros(math.prod(self.shape), *x.shape[2:])
        return zeros.index_copy_(0, self.index, x[0]).unflatten(0, self.shape)

    def attend(self, call: Substitution) -> Any:
        if call.mask is self.mask and self.is_only_padding and call.obstacle() is None:
            result = self._on_kernels(call._replace(mask=None).dense())
            if result is not None:
                return result[None], None
        return self.attend_padded(call, Substitution.run)

    def attend_padded(self, call: Substitution, run: Callable[[Substitution], Any]) -> Any:
        """For a window, a bias or PyTorch's kernel, attention alone gets the padded shapes."""
        query, key, value = (self.scatter(x.transpose(1, 2)).transpose(1, 2) for x in call[1:4])
        result, weights = run(call._replace(query=query, key=key, value=value))
        return self.gather(result), weights

    def _on_kernels(self, dense: attention.DenseCall) -> Tensor | None:
        query, key, value = dense.operands()
        if dense.terms or dense.takes_sdpa() or routes.why_no_kernels(query.device):
            return None
        tensors = {name: x[0].transpose(0, 1) for name, x in zip("qkv", (query, key, value))}
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values())
        tensors["starts"] = self.starts
        if dense.dropout:
            tensors["seed"] = torch.randint(2**62, (), device=query.device)
        program = programs.packed(
            tuple((name, x.dtype) for name, x in tensors.items()),
            programs.heads_of(query, key, value),
            attention.scale_of(query, dense.kwargs),
            dense.kwargs.get("softcap"),
            dense.dropout,
            trains,
        )
        operands = list(tensors.values())
        ints = [self.shape[0], self.longest, self.longest, len(self.index)]
        if not dispatch.are_plain(operands) or routes.why_no_kernel(program, operands, ints):
            return None
        if not trains:
            return ops.attention.direct(program, operands, ints, None)
        return ops.attention_with_stats(program, operands, ints, None)[0].to(value.dtype, copy=True)


class _PaddedCache:
    """The caller may reuse its cache, so the keys go into it at their padded places."""

    def __init__(self, cache: Any, packing: _Packing) -> None:
        self.cache, self.packing = cache, packing

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        padded = (self.packing.scatter(x.transpose(1, 2)).transpose(1, 2) for x in (keys, values))
        self.cache.update(*padded, *args, **kwargs)
        return keys, values  # it was empty, or the mask would be longer


def run(parts: direct.Parts, settings: Preferences, block: Any, args: Any, kwargs: Any) -> Any:
    packing = _packing_for(args, kwargs)
    if packing is None:
        return direct.run(parts, settings, lambda: block(*args, **kwargs))
    args, kwargs = masks.replaced(args, kwargs, packing.pack)
    settings = settings._replace(listener=packing.attend)
    return packing.unpack(direct.run(parts, settings, lambda: block(*args, **kwargs)))


def _packing_for(args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Packing | None:
    """None if there is no padding, or if the block also attends to another sequence."""
    given = (*args, *kwargs.values())
    if any(isinstance(x, Cache) and type(x) is not DynamicCache for x in given):
        return None
    hidden, *others = (x for x in given if isinstance(x, Tensor))
    found = [x for x in others if x.ndim == 4 and x.shape[1] == 1]
    if hidden.ndim != 3 or len(found) != 1:
        return None
    batch, tokens, _ = hidden.shape
    if found[0].shape not in ((batch, 1, tokens, tokens), (batch, 1, 1, tokens)):
        return None
    packing = _Packing(found[0], tokens)
    # A pooler reads place 0 even where it is padding.
    return packing if packing.has_first_places and len(packing.index) < batch * tokens else None


def with_zeros(output: Any, forward: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """A norm or a head after the blocks would otherwise leave its bias at the padded places."""
    mask = kwargs.get("attention_mask")
    if mask is None and len(args) > 1:
        mask = dict(zip(inspect.signature(forward).parameters, args)).get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.all() or not mask[:, 0].all():
        return output

    def zeroed(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(zeroed, x))
        has_tokens = isinstance(x, Tensor) and x.ndim == 3 and x.shape[:2] == mask.shape
        return x.masked_fill(mask.to(x.device)[..., None] == 0, 0) if has_tokens else x

    if not isinstance(output, dict):
        return zeroed(output)
    for name in list(output):
        output[name] = zeroed(output[name])
    return output


def require_possible(model: Any, found: Sequence[blocks.Block]) -> None:
    """Try the model on a small batch, and raise ValueError if packing would change its results."""
    states = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in states:
            module.training = False
        with torch.no_grad():
            obstacle = _obstacle(model, [block.module for block in found])
    except (RuntimeError, IndexError, TypeError, ValueError) as error:
        obstacle = f"it fails on a trial batch of packed tokens ({error})"
    finally:
        for module, was_training in states:
            module.training = was_training
    if obstacle is not None:
        raise ValueError(f"attnfuse: cannot unpad {type(model).__name__}: {obstacle}")


def _obstacle(model: Any, layers: Sequence[nn.Module]) -> str | None:
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    decodes = model.config.is_encoder_decoder or (
        (getattr(model.config, "use_cache", False) or model.can_generate())
        and any(getattr(module, "is_causal", False) for module in model.modules())
    )
    if decodes or not (layers and takes_mask and model.main_input_name == "input_ids"):
        return "it is not an encoder of text with repeated blocks and an `attention_mask`"
    for layer in layers:
        parts = direct.parts_of(layer)
        if parts is None or not parts.attentions:
            return (
                f"{type(layer).__name__} does not mix tokens by transformers' attention interface"
            )
    real = torch.tensor([[c == "1" for c in row] for row in _TRIAL], device=model.device)
    ids = (torch.arange(real.numel(), device=model.device) * 7 % 11 + 5).view(real.shape)
    calls: list[tuple[Any, ...]] = []

    def outputs(hook: Callable[..., Any]) -> list[Tensor]:
        handles = [layer.register_forward_hook(hook, with_kwargs=True) for layer in layers]
        try:
            found = dispatch.tensors_in(model(input_ids=ids, attention_mask=real.long()))
        finally:
            for handle in handles:
                handle.remove()
        return [x[real] if x.shape[:2] == real.shape else x for x in found if x.ndim < 4]

    def zero_padding(layer: Any, args: Any, kwargs: Any, result: Any) -> Any:
        packing = _packing_for(args, kwargs)
        return result if packing is None else packing.unpack(packing.pack(result))

    expected = outputs(lambda *call: calls.append(call))
    for layer, args, kwargs, result in calls:
        if problem := _block_obstacle(layer, args, kwargs, result):
            return f"{type(layer).__name__} {problem}"
    if not all(map(_is_close, outputs(zero_padding), expected)):
        return "the code around its blocks reads their results at padded places"
    return None


def _block_obstacle(layer: Any, args: Any, kwargs: Any, expected: Any) -> str | None:
    packing, parts = _packing_for(args, kwargs), direct.parts_of(layer)
    if packing is None or parts is None:
        return "is given no mask that shows the padding"
    packed = masks.replaced(args, kwargs, packing.pack)
    forward = inspect.unwrap(type(layer).forward)  # not through `enable`, if that came before

    def emptied(x: Any) -> Any:
        return _PaddedCache(DynamicCache(), x.packing) if type(x) is _PaddedCache else x

    def run_with(listener: Any, args: Any, kwargs: Any) -> list[Tensor]:
        settings = Preferences(None, False, listener)
        args, kwargs = masks.replaced(args, kwargs, emptied)
        result = direct.run(parts, settings, lambda: forward(layer, *args, **kwargs))
        return [x[0] for x in dispatch.tensors_in(result) if x.ndim == 3]

    def without_attention(args: Any, kwargs: Any) -> list[Tensor]:
        """Each token sees only itself. Queries and keys count among the results."""
        seen: list[Tensor] = []

        def attend(call: Substitution) -> Any:
            seen.extend(x[0].transpose(0, 1) for x in call[1:3])
            group = call.query.shape[1] // call.value.shape[1]
            return call.value.repeat_interleave(group, 1).transpose(1, 2).contiguous(), None

        return run_with(attend, args, kwargs) + seen

    def changed(change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        def each(x: Tensor) -> Tensor:
            return change(x) if x.shape[:2] == (1, len(packing.index)) and x.ndim < 4 else x

        return without_attention(*dispatch.tree_map_only(Tensor, each, packed))

    # NaN spreads through any weight, even one that is still zero.
    middle = torch.tensor([5], device=packing.index.device)
    spoilt = changed(lambda x: x.index_fill(1, middle, math.nan) if x.is_floating_point() else x)
    if any(x[:5].isnan().any() or x[6:].isnan().any() for x in spoilt):
        return "mixes tokens other than by attention"
    backwards = (x.flip(0) for x in changed(lambda x: x.flip(1)))
    found = run_with(lambda call: packing.attend_padded(call, Substitution.on_stock), *packed)
    wanted = [packing.gather(x)[0] for x in dispatch.tensors_in(expected) if x.ndim == 3]
    pairs = zip([*backwards, *found], [*without_attention(*packed), *wanted], strict=True)
    return None if all(_is_close(*pair) for pair in pairs) else "computes on its tokens' places"


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """Products of other shapes round differently."""
    tolerance = max(torch.finfo(expected.dtype).eps * 4, 1e-5) if found.is_floating_point() else 0
    return bool((found - expected).float().norm() <= tolerance * expected.float().norm())
