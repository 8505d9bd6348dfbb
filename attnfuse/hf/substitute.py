"""The attention function of a block that runs with no graph.

It takes the place of the function that the model would have called, and gets the same masks. A
call that the kernels cannot take goes to that function.
"""

import functools
import math
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from attnfuse.compat import dispatch, hf_models, hf_recording
from attnfuse.errors import UnfusedAttention
from attnfuse.hf import attention, eager, fallbacks, masks, programs, routes
from attnfuse.hf.turns import Turns
from attnfuse.ir.build import param
from attnfuse.ir.program import Summary
from attnfuse.programs.attention import KEY, QUERY
from attnfuse.runtime import launch, ops

NAME = "attnfuse_substitute"
_CAUSAL = KEY <= QUERY + param(3)  # with the number of keys there, every key is visible


class Preferences(NamedTuple):
    prefer: str | None
    strict: bool
    # It is handed each call, in place of `Substitution.run`.
    listener: Callable[["Substitution"], Any] | None = None
    turns: Turns | None = None  # of the model


class _Running(threading.local):
    settings: Preferences | None = None  # while this thread is in such a block


running = _Running()


class ConfigView:
    """An attention module's config while its block runs. Only the name of the attention differs."""

    def __init__(self, config: Any) -> None:
        vars(self).update(attnfuse_config=config, attnfuse_calls=set())

    def __getattr__(self, name: str) -> Any:
        if name == hf_models.ATTENTION and running.settings is not None:
            return NAME
        return getattr(self.attnfuse_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.attnfuse_config, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.attnfuse_config.__reduce_ex__(protocol)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.attnfuse_config)


def register() -> None:
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _make_mask)


def implementation(config: Any) -> str:
    """The name that the model was loaded with."""
    return hf_models.attention_of(config.attnfuse_config if type(config) is ConfigView else config)


def stock_function(module: nn.Module) -> Any:
    name = implementation(module.config)
    if name != "eager":
        return eager.interface(type(module)).get(name)
    place = eager.place(type(module))
    return getattr(sys.modules[place[0]], place[1]) if place else None


def _make_mask(config: Any, **given: Any) -> Any:
    return AttentionMaskInterface()[implementation(config)](config=config, **given)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    settings = running.settings
    assert settings is not None
    call = Substitution(module, query, key, value, attention_mask, kwargs, settings)
    return call.run() if settings.listener is None else settings.listener(call)


class Substitution(NamedTuple):
    """One call of the attention interface."""

    module: nn.Module
    query: Tensor  # [batch, heads, queries, head size]
    key: Tensor
    value: Tensor
    mask: Tensor | None
    kwargs: dict[str, Any]
    settings: Preferences

    def run(self) -> Any:
        obstacle = self.obstacle()
        return self.dense().run() if obstacle is None else self.fall_back(obstacle)

    def obstacle(self) -> str | None:
        module, kwargs = self.module, self.kwargs
        if hf_recording.wants_weights(module, kwargs):
            return "its weights are asked for"
        if implementation(module.config) == "sdpa":
            if kwargs.get("softcap") is not None or "s_aux" in attention.terms_of(module, kwargs):
                return "SDPA is given a soft cap or sinks"
            obstacle = eager.selection(kwargs)
        else:
            obstacle = eager.obstacle(module, kwargs)
        return obstacle or attention.obstacle_in(self.query, self.key, self.value)

    def dense(self) -> "_Substituted":
        return _Substituted(self)

    def fall_back(self, reason: str) -> Any:
        if self.settings.strict:
            raise UnfusedAttention(
                f"attnfuse: {type(self.module).__name__} is unfused, as {reason}"
            )
        if implementation(self.module.config) != attention.NAME:  # which gives its own warning
            message = f"{type(self.module).__name__} runs its stock attention, as {reason}"
            fallbacks.warn_once(
                getattr(self.module.config, "attnfuse_config", self.module), message
            )
        return self.on_stock()

    def on_stock(self) -> Any:
        return stock_function(self.module)(*self[:5], **self.kwargs)


class KernelCall(NamedTuple):
    program: str
    tensors: list[Tensor]
    ints: list[int]
    summary_program: str | None


class Scoring(NamedTuple):
    """What a call computes, apart from its tensors.

    Prompts and steps share one kernel, with a mask and without, so it is built once. A missing mask
    becomes a row that hides nothing, which the kernel does not read.
    """

    scale: float
    soft_cap: float | None
    mask_dtype: torch.dtype  # of the masks that this model makes

    def call(
        self, tensors: dict[str, Tensor], mask: Tensor | None, is_causal: bool = False
    ) -> KernelCall:
        query, key, value = tensors["q"], tensors["k"], tensors["v"]
        batch, heads, queries, keys = *query.shape[:3], key.shape[2]
        if mask is None:
            mask = _filled(self.mask_dtype == torch.bool, self.mask_dtype, keys.bit_length())
        tensors = tensors | {"mask": mask[..., :keys]}  # before release 5, it may be longer
        for name in tensors.keys() & {"mask", "bias"}:
            tensors[name] = tensors[name].expand(batch, heads, queries, keys)
        program, summary_program = programs.batched(
            tuple((name, tensor.dtype) for name, tensor in tensors.items()),
            programs.heads_of(query, key, value),
            self.scale,
            self.soft_cap,
            0.0,
            _CAUSAL,
            False,
            heads == 1 or tensors["mask"].stride(1) == 0,
            False,
        )
        ints = [batch, queries, keys, 0 if is_causal else keys]
        return KernelCall(program, list(tensors.values()), ints, summary_program)


def open_summary(call: KernelCall) -> Tensor:
    """For a call with no mask and no bias: every tile is wholly visible."""
    assert call.summary_program is not None
    return _open_summary(call.summary_program, *call.ints)


@functools.lru_cache(maxsize=16)
def _open_summary(program: str, *ints: int) -> Tensor:
    size = math.prod(launch.parse(program, Summary).shape(ints))
    return _filled(1, torch.uint8, size.bit_length())


@functools.cache
def _filled(value: int, dtype: torch.dtype, bits: int) -> Tensor:
    return torch.full((2**bits,), value, dtype=dtype, device="cpu")


class _Substituted(attention.DenseCall):
    def __init__(self, call: Substitution) -> None:
        self.call, self.stock = call, implementation(call.module.config)
        kwargs = call.kwargs
        if self.stock == "eager":  # only its mask makes it causal
            kwargs = kwargs | {"is_causal": False}
        elif self.stock == "sdpa" and kwargs.get("is_causal") is None:
            kwargs = kwargs | {"is_causal": getattr(call.module, "is_causal", True)}
        super().__init__(*call[:5], kwargs, call.settings.prefer)

    def scoring(self) -> Scoring:
        query = self.given[0]
        mask_dtype = torch.bool if self.stock == "sdpa" else query.dtype
        scale = attention.scale_of(query, self.kwargs)
        return Scoring(scale, self.kwargs.get("softcap"), mask_dtype)

    def on_eager(self, reason: str | None) -> Any:
        return self.call.fall_back(reason) if reason else self.call.on_stock()

    def on_kernels(self) -> Tensor | str:
        tensors, mask = dict(zip("qkv", self.operands())) | self.terms, self.mask
        if isinstance(mask, masks.Recipe) or self.dropout or not tensors["q"].is_cpu:
            return super().on_kernels()
        given = [*tensors.values(), *([] if mask is None else [mask])]
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in given)
        if trains or not dispatch.are_plain(given):
            return super().on_kernels()
        call = self.scoring().call(tensors, mask, self.is_causal)
        if missing := routes.why_no_kernel(*call[:3]):
            return missing
        if mask is None and "bias" not in tensors:
            summary = open_summary(call)
        else:
            summary = ops.mask_summary(call.summary_program, call.tensors, call.ints, True)
        return ops.attention.direct(*call[:3], summary)
