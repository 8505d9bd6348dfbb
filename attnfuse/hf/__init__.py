"""Hugging Face models on attnfuse. Importing this registers `attn_implementation="attnfuse"`."""

from collections.abc import Mapping
from typing import Any, TypeVar

from attnfuse.hf import releases

releases.require_supported()

from attnfuse.hf import attention, batching, hooks  # noqa: E402  (they import transformers)
from attnfuse.hf.compiler import Compiler  # noqa: E402

__all__ = ["disable", "enable"]

Model = TypeVar("Model")

attention.register()
batching.register()


def enable(
    model: Model,
    *,
    backend: str = "attnfuse",
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Model:
    """Compile this model's `forward`, `generate` and `generate_batch`, in place.

    The keywords are those of `torch.compile`. Other models are not affected.
    """
    releases.require_supported()
    hooks.install(model, Compiler(backend, mode, options))
    return model


def disable(model: Model) -> Model:
    """Undo `enable`."""
    hooks.remove(model)
    return model
