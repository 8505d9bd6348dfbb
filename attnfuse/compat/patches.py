"""Replacing a function of PyTorch for one compilation, while other threads keep the original."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

# Takes the original function, and then the call's arguments.
Replacement = Callable[..., Any]

_lock = threading.Lock()


@dataclass
class _Patch:
    original: Callable[..., Any]
    wrapper: Callable[..., Any]
    replacement: ContextVar[Replacement | None]
    users: int = 0


_installed: dict[tuple[Any, str], _Patch] = {}


@contextmanager
def replaced(owner: Any, name: str, replacement: Replacement) -> Iterator[None]:
    """In this block and this thread, `owner.name(...)` calls `replacement(original, ...)`."""
    with _lock:
        patch = _installed.get((owner, name)) or _install(owner, name)
        patch.users += 1
    token = patch.replacement.set(replacement)
    try:
        yield
    finally:
        patch.replacement.reset(token)
        with _lock:
            patch.users -= 1
            if not patch.users:
                del _installed[owner, name]
                # If someone has patched over it, the wrapper stays, and only calls the original.
                if getattr(owner, name) is patch.wrapper:
                    setattr(owner, name, patch.original)


def _install(owner: Any, name: str) -> _Patch:
    original = getattr(owner, name)
    current: ContextVar[Replacement | None] = ContextVar(name, default=None)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (replacement := current.get()) is None:
            return original(*args, **kwargs)
        return replacement(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    _installed[owner, name] = _Patch(original, wrapper, current)
    return _installed[owner, name]
