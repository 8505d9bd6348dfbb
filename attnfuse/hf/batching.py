"""Continuous batching, with no change to the model or its config.

A manager needs its model's attention to be attnfuse's, while other managers and other threads go
on using the model as it is. So it is handed a `_Served`, which runs each step on a replica of the
model: the same weights and leaves, under a copy of each module that holds a config.
"""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.generation import continuous_batching as stock

from attnfuse.compat.hf_models import attention_of, set_attention
from attnfuse.hf import attention, releases, subclasses
from attnfuse.hf.pages import Step

# What the step stands in for, or what would only make Dynamo guard on it.
_SCHEDULE = (
    "cache",
    "attention_mask",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
    "read_index",
    "write_index",
    "block_table",
    "logits_indices",
    "logits_processor_args",
)


def register() -> None:
    """A manager refuses any attention that it does not know, and has no hook to learn of one.
    The wrappers pass every model that does not use attnfuse straight on."""
    if releases.has_batching():
        manager = stock.ContinuousBatchingManager
        manager.__init__ = _serving(manager.__init__)
        manager.switch_to_cb_friendly_attn = _leaving_alone(manager.switch_to_cb_friendly_attn)
    else:
        for name in ("init_continuous_batching", "generate_batch"):
            setattr(stock.ContinuousMixin, name, _refusing(getattr(stock.ContinuousMixin, name)))


def _uses_attnfuse(model: Any) -> bool:
    return subclasses.ROLE in vars(model) or attention_of(model.config) == attention.NAME


def _serving(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def serving(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if not _uses_attnfuse(model):
            return initialise(manager, model, *args, **kwargs)
        releases.require_batching()
        manager.model = _Served(model)
        initialise(manager, manager.model, *args, **kwargs)
        # Each of these would pad every batch to a fixed size, which the kernels have no use for.
        settings = manager.continuous_batching_config
        settings.varlen_compile_config = settings.decode_compile_config = None
        settings.use_cuda_graph = (False, False)

    return serving


def _leaving_alone(switch: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(switch)
    def leaving_alone(manager: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(getattr(manager, "model", None), _Served):
            switch(manager, *args, **kwargs)

    return leaving_alone


def _refusing(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def refusing(model: Any, *args: Any, **kwargs: Any) -> Any:
        if _uses_attnfuse(model):
            releases.require_batching()
        return method(model, *args, **kwargs)

    return refusing


class _Served:
    """The model as one manager sees it."""

    def __init__(self, model: Any) -> None:
        config = copy.deepcopy(model.config)
        set_attention(config, attention.NAME, in_sub_configs=True)  # so the manager builds no mask
        vars(self).update(served=model, config=config)

    def __getattr__(self, name: str) -> Any:
        if name == "served" or name.startswith("__"):  # as `deepcopy` asks of an empty object
            raise AttributeError(name)
        return getattr(self.served, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.served, name, value)

    def eval(self) -> "_Served":
        self.served.eval()
        return self

    def __call__(self, **kwargs: Any) -> Any:
        # Made anew at each step, since an adapter or a layer may be changed between two.
        replica = _replica(self.served, {})
        if "write_index" not in kwargs:
            return _dry_run(replica, kwargs)
        step = Step(kwargs["cache"], kwargs)
        inputs = {name: _own(value) for name, value in kwargs.items() if name not in _SCHEDULE}
        return replica(**inputs, cache=step, attnfuse_step=step)


def _own(value: Any) -> Any:
    """The scheduler's tensors are slices of one buffer, on which Dynamo would guard too."""
    return value.clone() if isinstance(value, Tensor) else value


class _DryRun:
    """Takes the place of a step in the call from which a manager learns the cache's shapes."""

    def __init__(self) -> None:
        self.sites = 0

    def sharer(self, module: nn.Module) -> None:
        return None

    def attend(self, layer: None, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
        self.sites += 1
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])


def _dry_run(replica: Any, kwargs: dict[str, Any]) -> Any:
    """A layer that cached keys and attended by other means would have done so with no mask."""
    run = _DryRun()
    output = replica(**kwargs, attnfuse_step=run)
    if run.sites < len(kwargs["cache"].hooked):
        raise NotImplementedError(
            "attnfuse: cannot batch this model continuously: its layers do not hand their "
            "keywords to the attention interface, or another library has replaced their `forward`"
        )
    return output


def _replica(module: Any, configs: dict[int, Any]) -> Any:
    """The module itself, unless it or something in it may read the attention from a config."""
    state = vars(module)
    children = {
        name: None if child is None else _replica(child, configs)
        for name, child in state["_modules"].items()
    }
    # A module with no weights is no attention layer, and may keep state, as rotary tables do.
    has_config = isinstance(state.get("config"), PretrainedConfig) and (
        children or state["_parameters"]
    )
    if not has_config and children == state["_modules"]:
        return module
    replica = object.__new__(type(module))
    vars(replica).update(state, _modules=children)
    if has_config:
        vars(replica)["config"] = _with_attnfuse(state["config"], configs)
    if "forward" in state:
        vars(replica)["forward"] = _rebound(state["forward"], module, replica)
    return replica


def _with_attnfuse(config: Any, copies: dict[int, Any]) -> Any:
    if id(config) not in copies:
        copies[id(config)] = copy.copy(config)
        set_attention(copies[id(config)], attention.NAME, in_sub_configs=False)
    return copies[id(config)]


def _rebound(forward: Any, module: nn.Module, replica: nn.Module) -> Any:
    if isinstance(forward, subclasses.Wrapper):
        return subclasses.Wrapper(replica, forward.name, _rebound(forward.wrapped, module, replica))
    if isinstance(forward, types.MethodType) and forward.__self__ is module:
        return types.MethodType(forward.__func__, replica)
    return forward
