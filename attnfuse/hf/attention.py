"""`attn_implementation="attnfuse"`: transformers' attention interface, on the kernels."""

import operator
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from attnfuse.compat import dispatch, hf_recording, hf_transforms
from attnfuse.hf import eager, fallbacks, masks, pages, programs, routes, sdpa
from attnfuse.ir.limits import LIMITS
from attnfuse.ir.program import FLOAT_DTYPES
from attnfuse.runtime import ops

NAME = "attnfuse"
_DTYPES = frozenset(FLOAT_DTYPES)


def register() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, masks.make)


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
    obstacle = eager.obstacle(module, kwargs) or obstacle_in(query, key, value)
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
    call = DenseCall(module, query, key, value, attention_mask, kwargs)
    return call.run() if obstacle is None else call.on_eager(obstacle)


class DenseCall:
    """One call on dense tensors, and the three ways to run it."""

    def __init__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        kwargs: dict[str, Any],
        prefer: str | None = None,
    ) -> None:
        self.prefer = prefer
        self.module, self.given, self.kwargs = module, (query, key, value), kwargs
        self.mask = masks.opened(mask, module, query, key)
        self.is_causal = mask is None and _is_causal(module, query, kwargs)
        if isinstance(self.mask, masks.Recipe) and self.mask.pattern is not None:
            self.is_causal, self.mask = self.mask.pattern == "causal", None
        self.terms = terms_of(module, kwargs)
        self.dropout = float(kwargs.get("dropout") or 0.0)

    def run(self) -> tuple[Tensor, Tensor | None]:
        query, suits_sdpa = self.given[0], self.suits_sdpa()
        has_own = bool(eager.place(type(self.module)))
        if transform := hf_transforms.active():
            return self.without_kernels(f"it is under {transform}", suits_sdpa and not has_own)
        if self.takes_sdpa():
            return self.on_sdpa(), None
        if missing := routes.why_no_kernels(query.device):
            return self.without_kernels(missing, suits_sdpa)
        if has_own and routes.pass_will_fuse():
            return self.on_eager(None)
        found = self.on_kernels()
        return self.without_kernels(found, suits_sdpa) if isinstance(found, str) else (found, None)

    def suits_sdpa(self) -> bool:
        return "s_aux" not in self.terms and not self.kwargs.get("softcap")

    def takes_sdpa(self) -> bool:
        query, key, value = self.operands()
        masks_rows = self.is_causal or self.mask is not None
        return (
            self.suits_sdpa()
            and routes.prefers_sdpa(query, key, value, masks_rows, self.prefer)
            and sdpa.runs_fused(query, value, (self.mask, self.terms.get("bias")), self.dropout)
        )

    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = self.given
        if query.is_meta or not torch.is_autocast_enabled(query.device.type):
            return query, key, value
        dtype = torch.get_autocast_dtype(query.device.type)
        return query.to(dtype), key.to(dtype), value.to(dtype)

    def without_kernels(self, reason: str, takes_sdpa: bool) -> tuple[Tensor, Tensor | None]:
        if not takes_sdpa:
            return self.on_eager(reason)
        fallbacks.warn_of(self.module, f"runs on PyTorch's SDPA, as {reason}")
        return self.on_sdpa(), None

    def on_sdpa(self) -> Tensor:
        query, key, value = self.operands()
        mask = self.mask.for_sdpa() if isinstance(self.mask, masks.Recipe) else self.mask
        if mask is not None:  # before release 5, it may be longer than the keys
            mask = mask[..., : key.shape[2]].to(query.device)
        bias, scale = self.terms.get("bias"), scale_of(query, self.kwargs)
        return sdpa.attend(query, key, value, mask, bias, self.is_causal, scale, self.dropout)

    def on_eager(self, reason: str | None) -> tuple[Tensor, Tensor | None]:
        """The model's own function. With no reason it is no fallback: the backend will fuse it."""
        module, (query, key, value) = self.module, self.given
        place = eager.place(type(module))
        if not place:
            raise NotImplementedError(f"attnfuse: cannot run {type(module).__name__}: {reason}")
        if reason is not None:
            fallbacks.warn_of(module, f"runs its own eager attention, as {reason}")
        mask = self.mask.for_the_model() if isinstance(self.mask, masks.Recipe) else self.mask
        if self.is_causal:
            mask = query.new_ones((1, 1, query.shape[2], key.shape[2]), dtype=torch.bool).tril()
        if mask is not None and mask.dtype == torch.bool:  # eager only adds masks
            mask = query.new_zeros(()).where(mask, torch.finfo(query.dtype).min)
        own = getattr(sys.modules[place[0]], place[1])
        return own(module, query, key, value, mask, **self.kwargs)

    def on_kernels(self) -> Tensor | str:
        """The result, or why its kernel cannot be built."""
        (query, key, value), mask = self.operands(), self.mask
        batch, heads, queries, keys = *query.shape[:3], key.shape[2]
        tensors = {"q": query, "k": key, "v": value} | self.terms
        ints, visible = [batch, queries, keys], None
        if isinstance(mask, masks.Recipe) and torch.compiler.is_dynamo_compiling():
            tensors["mask"] = mask.for_sdpa()
        elif isinstance(mask, masks.Recipe):
            assert mask.condition is not None
            tensors |= {name: x.to(query.device) for name, x in mask.condition.tensors.items()}
            ints, visible = ints + mask.condition.ints, mask.condition.visible
        elif mask is not None:
            tensors["mask"] = mask[..., :keys]  # before release 5, it may be longer than the keys
        for name in ("mask", "bias"):
            if name in tensors:
                tensors[name] = tensors[name].expand(batch, heads, queries, keys)
        if self.dropout:
            tensors["seed"] = torch.randint(2**62, (), device=query.device)
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values())
        program, summary_program = programs.batched(
            tuple((name, tensor.dtype) for name, tensor in tensors.items()),
            programs.heads_of(query, key, value),
            scale_of(query, self.kwargs),
            self.kwargs.get("softcap"),
            self.dropout,
            visible,
            self.is_causal,
            "mask" in tensors and tensors["mask"].stride(1) == 0,
            trains,
        )
        operands, summary = list(tensors.values()), None
        is_direct = not torch.compiler.is_compiling() and dispatch.are_plain(operands)
        if is_direct and (missing := routes.why_no_kernel(program, operands, ints)):
            return missing
        if summary_program is not None:
            summary = ops.mask_summary(summary_program, [x.detach() for x in operands], ints, True)
        if trains:  # backward reads the op's own result, and the model may write to what it gets
            result = ops.attention_with_stats(program, operands, ints, summary)[0]
            return ops.snapshot(result) if result.dtype == value.dtype else result.to(value.dtype)
        if is_direct:  # the dispatcher would take a fifth of a short step's call
            return ops.attention.direct(program, operands, ints, summary)
        return ops.attention(program, operands, ints, summary)


def _is_causal(module: nn.Module, query: Tensor, kwargs: dict[str, Any]) -> bool:
    """For a call with no mask, as SDPA decides it."""
    is_causal = kwargs.get("is_causal")
    is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    return True if is_causal and query.shape[2] > 1 else False  # noqa: SIM210  (not a SymBool)


def obstacle_in(query: Tensor, key: Tensor, value: Tensor) -> str | None:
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


def terms_of(module: nn.Module, kwargs: dict[str, Any]) -> dict[str, Tensor]:
    sinks = kwargs.get("s_aux")
    sinks = getattr(module, "sinks", None) if sinks is None else sinks
    found = {"s_aux": sinks.flatten()} if isinstance(sinks, Tensor) else {}
    if (bias := kwargs.get("position_bias")) is not None:
        found["bias"] = bias
    return found


def scale_of(query: Tensor, kwargs: dict[str, Any]) -> float:
    scale = kwargs.get("scaling")
    return operator.index(query.shape[3]) ** -0.5 if scale is None else float(scale)


def _in_pages(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, kwargs: dict[str, Any]
) -> Tensor:
    step, sinks = kwargs["attnfuse_step"], terms_of(module, kwargs).get("s_aux")
    layer = kwargs["attnfuse_layer"] if "attnfuse_layer" in kwargs else step.sharer(module)
    return step.attend(
        layer, query, key, value, scale_of(query, kwargs), kwargs.get("softcap"), sinks
    )
