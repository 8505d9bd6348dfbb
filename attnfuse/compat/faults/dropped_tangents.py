"""Compiled code drops its inputs' tangents in silence (torch 2.11 to 2.14).

Dynamo has no guard on forward-mode differentiation that was entered outside the function.

https://github.com/pytorch/pytorch/issues/187284
"""

import torch


def guard_forward_mode() -> None:
    """Have Dynamo compile again when `autograd.in_forward_mode` changes."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource

    if torch._guards.TracingContext.try_get() is not None:
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
