"""The releases of transformers that attnfuse serves."""

import importlib.metadata

_OLDEST, _FIRST_UNKNOWN = (4, 57), (6, 0)
# Continuous batching has no public hook for its cache, so each release has to be checked.
_BATCHING = (5, 27)


def require_supported() -> None:
    advice = "`pip install 'attnfuse[hf]'` installs one that it serves"
    try:
        version = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"attnfuse.hf needs transformers: {advice}") from None
    if not _OLDEST <= _installed() < _FIRST_UNKNOWN:
        raise ImportError(f"attnfuse.hf needs transformers 4.57 or 5.x, not {version}: {advice}")


def has_batching() -> bool:
    return _installed() == _BATCHING


def require_batching() -> None:
    if not has_batching():
        raise RuntimeError(
            f"attnfuse: continuous batching needs transformers {_BATCHING[0]}.{_BATCHING[1]}, not "
            f"{importlib.metadata.version('transformers')}. `generate` works on this release."
        )


def _installed() -> tuple[int, ...]:
    return tuple(map(int, importlib.metadata.version("transformers").split(".")[:2]))
