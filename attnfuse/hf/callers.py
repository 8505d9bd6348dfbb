"""Keeping attnfuse's frames out of the warnings that transformers aims at its caller."""

import inspect
import types
from collections.abc import Callable
from typing import Any

_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


def call_as_caller(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any]:
    """The call, made from a frame with the file, line and module of the nearest outside frame."""
    frame: Any = inspect.currentframe()
    while frame.f_back is not None and is_ours(frame):
        frame = frame.f_back
    place = {"co_filename": frame.f_code.co_filename, "co_firstlineno": frame.f_lineno or 0}
    call = types.FunctionType(_CALL.replace(co_name=frame.f_code.co_name, **place), frame.f_globals)
    return lambda: call(function, args, kwargs)


def is_ours(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("attnfuse.")
