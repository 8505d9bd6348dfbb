"""x"""

import torch


def guard_forward_mode() -> None:
    """Have Dynamo compile again when `tensors.in_forward_mode` changes."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource

    if torch._guards.TracingContext.try_get() is not None:
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
