"""What a pickle of an enabled model names: one public function, with plain arguments."""

from collections.abc import Callable
from typing import Any

_makers: dict[str, Callable[..., Any]] = {}


def register(kind: str, make: Callable[..., Any]) -> None:
    """Released kinds, and the order of their fields, must stay as they are."""
    _makers[kind] = make


def restore(kind: str, *fields: Any) -> Any:
    """Rebuild a part of a pickled model. `pickle` calls this; programs have no need to."""
    return _makers[kind](*fields)


restore.__module__ = "attnfuse.hf"
