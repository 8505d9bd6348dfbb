"""Dynamo compiles again for each value of a module's int attribute (torch 2.11 to 2.14).

A cache's position is often one, so every step would compile, until the recompile limit. The cure is
`dynamic_sources`, a setting of the process. What is added there goes with `torch.compiler.reset()`.
"""

import re
from typing import Any

import torch
from torch._dynamo import eval_frame, pgo
from torch._dynamo.symbolic_convert import tls

_config: Any = torch.compiler.config


class _Added(set[str]):
    """Dynamo calls `reset` on whatever is among its `cached_backends`."""

    def reset(self) -> None:
        kept = (source for source in _config.dynamic_sources.split(",") if source not in self)
        _config.dynamic_sources = ",".join(kept)


def free_moving_attributes() -> None:
    """Make symbolic, from the next compilation on, each int attribute that the function being
    compiled has been seen with two values of."""
    translator = getattr(tls, "current_tx", None)
    state = translator and pgo.get_code_state().get(pgo.CodeId.make(translator.f_code))
    backends: dict[int, Any] = eval_frame.cached_backends
    for name, seen in state.automatic_dynamic.items() if state else ():
        is_moving = seen.scalar is pgo.auto_dynamic and seen.size is pgo.auto_dynamic
        pattern, sources = re.escape(name) + "$", _config.dynamic_sources.split(",")
        if is_moving and re.fullmatch(r"L\[[^,: ]*\.\w+", name) and pattern not in sources:
            backends.setdefault(id(_Added), _Added()).add(pattern)
            _config.dynamic_sources = ",".join(filter(None, [*sources, pattern]))
