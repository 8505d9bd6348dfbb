"""x"""

import re
from typing import Any

import torch


def free_moving_attributes() -> None:
    """Make symbolic, from the next compilation on, each int attribute that the function being
    compiled has been seen with two values of. Dynamo holds those of modules constant."""
    from torch._dynamo import pgo
    from torch._dynamo.symbolic_convert import tls

    translator = getattr(tls, "current_tx", None)
    state = translator and pgo.get_code_state().get(pgo.CodeId.make(translator.f_code))
    config: Any = torch.compiler.config
    for name, seen in state.automatic_dynamic.items() if state else ():
        is_moving = seen.scalar is pgo.auto_dynamic and seen.size is pgo.auto_dynamic
        pattern = re.escape(name) + "$"
        if is_moving and re.fullmatch(r"L\[[^,: ]*\.\w+", name):
            config.dynamic_sources = ",".join(
                dict.fromkeys(filter(None, [*config.dynamic_sources.split(","), pattern]))
            )
