"""Hugging Face models on attnfuse. Importing this registers `attn_implementation="attnfuse"`."""

from collections.abc import Mapping
from typing import Any, TypeVar

from attnfuse.hf import releases

releases.require_supported()

# These import transformers.
from attnfuse.hf import attention, batching, hooks, progress, stored, substitute  # noqa: E402
from attnfuse.hf.compiler import Compiler  # noqa: E402
from attnfuse.hf.pickles import restore  # noqa: E402

__all__ = ["disable", "enable", "restore"]

Model = TypeVar("Model")

attention.register()
batching.register()
progress.register()
substitute.register()
stored.keep_old_names()


def enable(
    model: Model,
    *,
    backend: str = "attnfuse",
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    unpad: bool = False,
) -> Model:
    """Speed up this model's `forward`, `generate` and `generate_batch`, in place.

    `backend`, `mode` and `options` are those of `torch.compile`. With `unpad`, an encoder's blocks
    compute only real tokens, and padded places hold zeros. Other models are not affected.
    """
    releases.require_supported()
    hooks.install(model, Compiler(backend, mode, options, unpad))
    return model


def disable(model: Model) -> Model:
    """Undo `enable`."""
    hooks.remove(model)
    return model
