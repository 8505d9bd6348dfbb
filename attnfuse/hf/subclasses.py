"""Giving one module other methods, with no reference from the module to itself.

A method stored on a module has to point back at it. The module is then freed only by the garbage
collector, and a shallow copy runs the original. So, as in `torch.nn.utils.parametrize`, the module
moves to a subclass of the same name. Its methods hand each call to the module's *role*.
"""

import copyreg
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from attnfuse.hf import pickles

ROLE = "attnfuse_role"  # the attribute
METHODS = ("forward", "generate", "get_compiled_call")


class _Enabled:
    """The first base of each subclass. The second is the module's own class."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases stored every method on the module, and pickled it there."""
        stale = [name for name, x in state.items() if isinstance(x, Wrapper) and x.wrapped is None]
        super().__setstate__({n: x for n, x in state.items() if n not in stale})  # type: ignore[misc]
        if ROLE not in vars(self):
            leave(self)


class Wrapper:
    """Takes the place of a method that another library, such as accelerate, stored on a module."""

    def __init__(self, module: Any, name: str, wrapped: Callable[..., Any] | None) -> None:
        self.module, self.name, self.wrapped = module, name, wrapped

    def __reduce__(self) -> Any:
        return pickles.restore, ("method",), vars(self)

    @property
    def original(self) -> Callable[..., Any]:
        if self.wrapped is not None:
            return self.wrapped
        return getattr(type(self.module), self.name).__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` and `Trainer` read it to choose their arguments."""
        return inspect.signature(self.original)

    def __getattr__(self, name: str) -> Any:
        if name in ("__code__", "__name__"):  # `torch.export` reads them
            return getattr(self.original, name)
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_traced():
            return self.original(*args, **kwargs)
        return _hand_over(self.module, self.name, self.original, args, kwargs)


def enter(module: nn.Module, role: Any) -> None:
    """Calls go to `getattr(role, name)(module, original, args, kwargs)`, where there is one."""
    vars(module)[ROLE] = role
    for name in METHODS:
        if name in vars(module) and hasattr(role, name):
            vars(module)[name] = Wrapper(module, name, vars(module)[name])
        elif hasattr(module, name) and hasattr(role, name):
            # Only if needed: a layer checkpoints only in the `forward` of its very own class.
            move(module)


def move(module: Any) -> None:
    if not isinstance(module, _Enabled):
        kind: Any = type(module)
        object.__setattr__(module, "__class__", _subclass(kind))


def leave(module: Any) -> None:
    vars(module).pop(ROLE, None)
    for name in METHODS:
        if isinstance(wrapper := vars(module).get(name), Wrapper):
            vars(module)[name] = wrapper.wrapped
    if _is_ours(type(module)):  # under another library's subclass, ours stays and does nothing
        object.__setattr__(module, "__class__", type(module).__bases__[1])


def _is_ours(kind: Any) -> bool:
    return kind.__bases__[0] is _Enabled


@functools.cache
def _subclass(base: Any) -> Any:
    namespace = {name: _method(base, name) for name in METHODS if hasattr(base, name)}
    # transformers finds its tables and a model's source by these.
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    meta: Any = type(base)
    return _metaclass(meta)(base.__name__, (_Enabled, base), namespace | names)


@functools.cache
def _metaclass(base: Any) -> Any:
    """A subclass's name leads to the original class, so `pickle` has to be told how to make it."""
    kind = type("EnabledType", (base,), {})
    copyreg.pickle(kind, _reduce_class)
    return kind


def _reduce_class(kind: Any) -> Any:
    return (pickles.restore, ("class", kind.__bases__[1])) if _is_ours(kind) else kind.__qualname__


pickles.register("class", _subclass)
pickles.register("method", lambda: object.__new__(Wrapper))


def _method(base: type, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(base, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_traced():
            return getattr(base, name)(self, *args, **kwargs)
        return _hand_over(self, name, getattr(base, name).__get__(self), args, kwargs)

    return method


def _is_traced() -> bool:
    compiler = torch.compiler
    return compiler.is_dynamo_compiling() or compiler.is_exporting() or torch.jit.is_tracing()


def _hand_over(module: Any, name: str, original: Any, args: Any, kwargs: Any) -> Any:
    handle = getattr(vars(module).get(ROLE), name, None)
    return original(*args, **kwargs) if handle is None else handle(module, original, args, kwargs)
