"""Cleaning up in a way that Ctrl-C cannot cut short."""

from collections.abc import Callable
from typing import Any


def with_cleanup(run: Callable[[], Any], clean_up: Callable[[], None]) -> Any:
    """An interrupt can arrive inside a `finally` too, so `clean_up` is then run again. It must
    work after any part of `run`, and after any part of itself."""
    try:
        try:
            return run()
        finally:
            clean_up()
    except BaseException:
        clean_up()
        raise
