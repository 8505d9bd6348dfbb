"""`attn_implementation="attnfuse"`: transformers' attention interface, on the kernels."""

import operator
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from attnfuse.compat import dispatch, hf_recording
from attnfuse.hf import eager, masks, pages, programs
from attnfuse.ir.limits import LIMITS
from attnfuse.ir.program import FLOAT_DTYPES
from attnfuse.ir.work import kind_of_work
from attnfuse.runtime import ops

NAME = "attnfuse"
_DTYPES = frozenset(FLOAT_DTYPES)

_is_for_the_pass = ContextVar("is_for_the_pass", default=False)


def register() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, masks.make)


@contextmanager
def left_to_the_pass() -> Iterator[None]:
    """While `enable` traces a block, attention is spelled out, so that its mask is fused too."""
    token = _is_for_the_pass.set(True)
    try:
        yield
    finally:
        _is_for_the_pass.reset(token)


@torch.compiler.assume_constant_result
def _pass_will_fuse() -> bool:
    return _is_for_the_pass.get()


def attend(
    module: nn.Module,
    query: Tensor,  # [batch, heads, queries, head size]
    key: Tensor,  # [batch, KV heads, keys, head size]
    value: Tensor,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The result is [batch, queries, heads, value size]."""
    if kwargs.get("block_indices") is not None:
        raise NotImplementedError(
            "attnfuse: this model's block-sparse attention needs sdpa or eager"
        )
    obstacle = eager.obstacle(module, kwargs) or _obstacle(query, key, value)
    if hf_recording.wants_weights(module, kwargs):
        obstacle = "its weights are asked for"
    if "attnfuse_step" in kwargs:
        # transformers makes no mask for a step, though it does for a manager's dry run.
        has_mask = attention_mask is not None and isinstance(kwargs["attnfuse_step"], pages.Step)
        if has_mask or kwargs.get("position_bias") is not None:
            obstacle = "it has a mask or bias of its own"
        if obstacle is not None:
            raise NotImplementedError(f"attnfuse: cannot batch this model continuously: {obstacle}")
        return _in_pages(module, query, key, value, kwargs), None
    place = eager.place(type(module))
    if obstacle is None and not (place and _pass_will_fuse()):
        return _in_tensors(module, query, key, value, attention_mask, kwargs), None
    if not place:
        raise NotImplementedError(f"attnfuse: cannot run {type(module).__name__}: {obstacle}")
    if not torch.compiler.is_dynamo_compiling():
        message = f"attnfuse: {type(module).__name__} runs its own eager attention, as {obstacle}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    if attention_mask is None and _is_causal(module, query, kwargs):
        shape = 1, 1, query.shape[2], key.shape[2]
        attention_mask = query.new_ones(shape, dtype=torch.bool).tril()
    if attention_mask is not None and attention_mask.dtype == torch.bool:  # eager only adds masks
        lowest = torch.finfo(query.dtype).min
        attention_mask = query.new_zeros(()).where(attention_mask, lowest)
    own = getattr(sys.modules[place[0]], place[1])
    return own(module, query, key, value, attention_mask, **kwargs)


def _is_causal(module: nn.Module, query: Tensor, kwargs: dict[str, Any]) -> bool:
    """For a call with no mask, as SDPA decides it."""
    is_causal = kwargs.get("is_causal")
    is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    return True if is_causal and query.shape[2] > 1 else False  # noqa: SIM210  (not a SymBool)


def _obstacle(query: Tensor, key: Tensor, value: Tensor) -> str | None:
    q, k, v = query.shape, key.shape, value.shape
    if not {query.dtype, key.dtype, value.dtype} <= _DTYPES:
        return f"the kernels do not take {query.dtype}"
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0]):
        return "its tensors are not [batch, heads, tokens, head size]"
    if k[1] != v[1] or q[1] % k[1]:
        return "its query heads are not whole groups of its key and value heads"
    if max(k[3], v[3]) > LIMITS["head size"]:
        return f"its head size is over {LIMITS['head size']}"
    return None


def _terms(module: nn.Module, kwargs: dict[str, Any]) -> dict[str, Tensor]:
    sinks = kwargs.get("s_aux")
    sinks = getattr(module, "sinks", None) if sinks is None else sinks
    found = {"s_aux": sinks.flatten()} if isinstance(sinks, Tensor) else {}
    if (bias := kwargs.get("position_bias")) is not None:
        found["bias"] = bias
    return found


def _scale(query: Tensor, kwargs: dict[str, Any]) -> float:
    scale = kwargs.get("scaling")
    return operator.index(query.shape[3]) ** -0.5 if scale is None else float(scale)


def _in_pages(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, kwargs: dict[str, Any]
) -> Tensor:
    step, sinks = kwargs["attnfuse_step"], _terms(module, kwargs).get("s_aux")
    layer = kwargs["attnfuse_layer"] if "attnfuse_layer" in kwargs else step.sharer(module)
    return step.attend(
        layer, query, key, value, _scale(query, kwargs), kwargs.get("softcap"), sinks
    )


def _on_pytorchs_kernel(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, kwargs: dict[str, Any]
) -> Tensor:
    options: dict[str, Any] = {"is_causal": is_causal, "scale": _scale(query, kwargs)}
    options["enable_gqa"] = True if query.shape[1] != key.shape[1] else False  # noqa: SIM210
    out = F.scaled_dot_product_attention(
        query, key, value, None, kwargs.get("dropout") or 0.0, **options
    )
    return out.transpose(1, 2).contiguous()


def _in_tensors(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    kwargs: dict[str, Any],
) -> Tensor:
    batch, heads, queries, keys = *query.shape[:3], key.shape[2]
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    tensors = {"q": query, "k": key, "v": value} | _terms(module, kwargs)
    is_causal = mask is None and _is_causal(module, query, kwargs)
    if len(tensors) == 3 and masks.hides_nothing(mask) and not kwargs.get("softcap"):
        work = kind_of_work(
            trains=query.requires_grad or key.requires_grad or value.requires_grad,
            queries=queries,
            keys=keys,
            value_size=operator.index(value.shape[3]),
            masks_rows=is_causal,
        )
        if masks.prefers_sdpa(query.device, query.dtype, work):
            return _on_pytorchs_kernel(query, key, value, is_causal, kwargs)
    ints, visible = [batch, queries, keys], None
    if isinstance(mask, masks.LazyMask):
        fits = not torch.compiler.is_dynamo_compiling() and mask.shape == (batch, 1, queries, keys)
        if fits and mask.built is None and mask.device == query.device:
            tensors |= mask.condition.tensors
            ints, visible = ints + mask.condition.ints, mask.condition.visible
        else:
            mask = mask.tensor()
    if visible is None and mask is not None:
        tensors["mask"] = mask[..., :keys]  # before release 5, it may be longer than the keys
    for name in ("mask", "bias"):
        if name in tensors:
            tensors[name] = tensors[name].expand(batch, heads, queries, keys)
    if dropout := float(kwargs.get("dropout") or 0.0):
        tensors["seed"] = torch.randint(2**62, (), device=query.device)
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values())
    program, summary_program = programs.batched(
        tuple((name, tensor.dtype) for name, tensor in tensors.items()),
        programs.heads_of(query, key, value),
        _scale(query, kwargs),
        kwargs.get("softcap"),
        dropout,
        visible,
        is_causal,
        "mask" in tensors and tensors["mask"].stride(1) == 0,
        trains,
    )
    operands, summary = list(tensors.values()), None
    if summary_program is not None:
        summary = ops.mask_summary(summary_program, [x.detach() for x in operands], ints, True)
    if trains:  # backward reads the op's own result, and the model may write to what it is given
        return ops.snapshot(ops.attention_with_stats(program, operands, ints, summary)[0])
    if torch.compiler.is_compiling() or not dispatch.are_plain(operands):
        return ops.attention(program, operands, ints, summary)
    return ops.attention.direct(program, operands, ints, summary)  # a fifth of a short step's call
