"""Hugging Face generation on attnfuse."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any, TypeVar

__all__ = ["disable", "enable"]

Model = TypeVar("Model")

# Continuous batching has no public hook for its cache, so each release has to be checked.
_SERVED = ("5.27",)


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
    require_served_version()
    from attnfuse.hf import hooks

    hooks.install(model, hooks.Compiler(backend, mode, options))
    return model


def disable(model: Model) -> Model:
    """Undo `enable`."""
    require_served_version()
    from attnfuse.hf import hooks

    hooks.remove(model)
    return model


def require_served_version() -> None:
    advice = "`pip install 'attnfuse[hf]'` installs one that it serves"
    try:
        version = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"attnfuse.hf needs transformers: {advice}") from None
    if ".".join(version.split(".")[:2]) not in _SERVED:
        served = " or ".join(_SERVED)
        raise ImportError(f"attnfuse.hf needs transformers {served}, not {version}: {advice}")
