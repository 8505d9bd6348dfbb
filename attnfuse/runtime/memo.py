"""Remembering what a call's checks found, for the next call of the same shapes."""

from typing import Any, TypeVar

T = TypeVar("T")

_MOST = 512  # a growing cache has new shapes at every step


class Memo(dict[tuple[Any, ...], Any]):
    def keep(self, key: tuple[Any, ...], value: T) -> T:
        if len(self) >= _MOST:
            self.clear()
        self[key] = value
        return value
