"""A tensor that stands for another, also where `__torch_function__` is not asked.

TorchScript, `torch.tensor` and `vmap` go straight to the dispatcher. Dynamo does not trace a class
that has `__torch_dispatch__`, but the dispatcher looks for it on the instance.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

Kind = TypeVar("Kind", bound=Tensor)


class _Dispatched(Tensor):
    """An instance gets the dispatch key for Python when it is made, and keeps it."""

    __torch_dispatch__: Any = NotImplemented


def stand_in(like: Tensor, kind: type[Kind], run: Callable[..., Any]) -> Kind:
    """Each operator on the result calls `run(operator, types, args, kwargs)`."""
    made: Any = Tensor._make_subclass(_Dispatched, like)
    made.__class__, made.__torch_dispatch__ = kind, run
    return made
