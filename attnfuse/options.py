"""What `torch.compile(mode=..., options=...)` asks of attnfuse, and what is left for Inductor."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from attnfuse.compat.inductor import config_for, option_names
from attnfuse.runtime.choices import preference

OWN = ("strict", "dump", "prefer", "blocks_from")


@dataclass(frozen=True)
class Options:
    strict: bool = False
    dump: Path | None = None
    prefer: str = field(default_factory=preference)
    inductor: dict[str, Any] = field(default_factory=dict)
    blocks_from: int | None = None  # bytes of scores; None for the device's usual size
    # These two are not the user's to set.
    has_inductor: bool = False
    may_guard: bool = True


def parse(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    given = dict(options or {})
    strict, dump = given.pop("strict", False), given.pop("dump", None)
    if not isinstance(strict, bool):
        raise TypeError(f"attnfuse: the option 'strict' must be True or False, not {strict!r}")
    if not isinstance(dump, str | os.PathLike | None):
        raise TypeError(f"attnfuse: the option 'dump' must be a folder's path, not {dump!r}")
    prefer = preference(given.pop("prefer", None))
    blocks_from = given.pop("blocks_from", None)
    if blocks_from is not None and (type(blocks_from) is not int or blocks_from < 0):
        raise TypeError(
            f"attnfuse: the option 'blocks_from' must be a number of bytes, not {blocks_from!r}"
        )
    _require_known(given)
    dump = dump or os.environ.get("ATTNFUSE_DUMP")
    return Options(
        strict, Path(dump) if dump else None, prefer, config_for(mode, given), blocks_from
    )


def _require_known(options: Mapping[str, Any]) -> None:
    known = option_names() if options else []
    for name in options:
        if str(name).replace("-", "_") not in known:
            near = difflib.get_close_matches(str(name), [*OWN, *known], n=1)
            raise ValueError(
                f"attnfuse: unknown option {name!r}."
                + (f" Did you mean {near[0]!r}?" if near else "")
                + " The options are 'strict', 'dump', 'prefer', 'blocks_from' and those of"
                + " torch._inductor.list_options()."
            )
