"""Inductor's attention patterns that take a mask give wrong results (torch 2.11 to 2.14).

They hand the mask to SDPA, where a row that is hidden whole gives zeros, and not NaN or an average.
Some also read `mask != 0` as `mask == 1`, or an added boolean as a condition. The others stay on.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def switched_off() -> AbstractContextManager[Any]:
    from torch._inductor.pattern_matcher import ReplacementPatternEntry

    replace = ReplacementPatternEntry.apply

    def unless_masked(entry: Any, match: Any, *args: Any) -> None:
        if not ("query" in match.kwargs and any("mask" in name for name in match.kwargs)):
            replace(entry, match, *args)

    return mock.patch.object(ReplacementPatternEntry, "apply", unless_masked)
