"""Some matches of Inductor's attention patterns give wrong results (torch 2.11 to 2.14).

Those with a mask hand it to SDPA, where a row that is hidden whole gives zeros, and not NaN or an
average. Some also read `mask != 0` as `mask == 1`, or an added boolean as a condition. Those
for training lose the queries' gradient when the keys share a large offset. And every stored pattern
ignores its integers, so it takes a softmax or a transpose over the wrong axes.
"""

from contextlib import AbstractContextManager
from types import CellType, FunctionType
from typing import Any
from unittest import mock


def switched_off() -> AbstractContextManager[Any]:
    from torch._inductor.pattern_matcher import ReplacementPatternEntry

    replace = ReplacementPatternEntry.apply

    def unless_wrong(entry: Any, match: Any, *args: Any) -> None:
        is_off = any("mask" in name or name.startswith("tangents") for name in match.kwargs)
        if "query" not in match.kwargs or (not is_off and _is_exact(entry.extra_check, match)):
            replace(entry, match, *args)

    return mock.patch.object(ReplacementPatternEntry, "apply", unless_wrong)


def _is_exact(check: FunctionType, match: Any) -> bool:
    """Inductor's own check. With no stored pattern, it traces one for these very operands."""
    cells = tuple(
        CellType(None) if name == "search_fn_pattern" else cell
        for name, cell in zip(check.__code__.co_freevars, check.__closure__ or ())
    )
    return bool(FunctionType(check.__code__, check.__globals__, closure=cells)(match))
