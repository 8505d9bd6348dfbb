"""The Python state that a block's code can read, and whether any of it has changed.

The search starts at the block and at the globals of each function that runs. It follows every
container, and those attributes whose names appear in code that has run. It stops at a tensor, whose
contents a replay reads anew.
"""

import contextvars
import copy
import dis
import enum
import functools
import gc
import logging
import operator
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from attnfuse.compat import dispatch, recording
from attnfuse.hf import direct, eager, subclasses

VALUES = (type(None), bool, int, float, complex, str, bytes, range, type(...), enum.Enum)
VALUES += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
# These hold no state, or none that can be read without a call that the recorder sees.
_CLOSED = (
    *(types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType, re.Pattern),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.UnionType, types.GenericAlias, logging.Logger),
    *(type(threading.Lock()), type(threading.RLock())),
)
_CACHED = type(functools.cache(len))
_TRUSTED = ("torch", "transformers", "attnfuse")  # what these cache is never changed
_WRAPPERS = (tuple, frozenset, slice, property, staticmethod, classmethod, functools.partial)
_WRAPPERS += (types.MethodType,)  # type: ignore[assignment]
_CONTAINERS = (dict, list, set, types.CellType)
_OPEN_BASES = {object, types.SimpleNamespace, threading.local, OrderedDict, defaultdict}
_OPEN_BASES |= {*_CONTAINERS, *_WRAPPERS}
_IMPLICIT = {"__call__", "__getattr__", "__getattribute__", "__getitem__", "forward", "wrapped"}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_MOST_OBJECTS = 200_000
_MISSING = "<missing>"


class CannotReplay(Exception):
    """Its text completes "the block is not replayed, as"."""


class _Variable:
    """A context variable, read as a namespace is."""

    def __init__(self, variable: contextvars.ContextVar[Any]) -> None:
        self.get = lambda name, missing: variable.get(missing)


class _Fingerprint:
    """A check of many objects in a few native loops. It also fails after a change that was undone,
    as by another thread's call of a block, so a failure is only a reason to look closer."""

    def __init__(self, mutable: list[tuple[Any, Any]], layouts: list[tuple[Tensor, Any]]) -> None:
        objects, tensors = [x for x, _ in mutable], [x for x, _ in layouts]
        tables = [vars(x) for x in objects if _kind(type(x)) != "container" and _has_attributes(x)]
        plain = [x for x in objects if type(x) is dict or (type(x) is OrderedDict and not x)]
        self._versioned = plain + tables * recording.ATTRIBUTES_HAVE_VERSIONS
        versioned = set(map(id, self._versioned))
        self._others = [x for x in objects + tables if id(x) not in versioned]
        self._keyed = [x for x in self._others if isinstance(x, dict)]
        self._tensors, self._have_same_layouts = tensors, recording.layout_check(tensors)
        self._numbers, self._referents = self._read()

    def holds(self) -> bool:
        numbers, referents = self._read()
        is_same = numbers == self._numbers and _are_same(referents, self._referents)
        return is_same and self._have_same_layouts()

    def _read(self) -> tuple[list[int], list[Any]]:
        numbers = [*map(recording.version, self._versioned), *map(Tensor.data_ptr, self._tensors)]
        return numbers, [*gc.get_referents(*self._others), *chain.from_iterable(self._keyed)]


class Watch:
    def __init__(self) -> None:
        self.roots: list[Any] = []
        self.functions: dict[tuple[types.CodeType, int], dict[str, Any]] = {}  # their globals
        self.tensors: dict[int, Tensor] = {}  # by storage
        self._names: set[Any] = set(_IMPLICIT)  # and the code that has run
        self._waiting: dict[Any, tuple[Any, ...]] = {}  # what a name would lead to
        self._seen: dict[int, Any] = {}
        self._mutable: list[tuple[Any, list[Any]]] = []  # each with its contents
        self._namespaces: list[tuple[Mapping[str, Any], int]] = []  # each with its length
        self._entries: list[tuple[Mapping[str, Any], str, Any]] = []
        self._layouts: list[tuple[Tensor, tuple[Any, ...]]] = []
        self._quick: list[_Fingerprint] = []
        self._covered = 0, 0  # by those, of the mutable objects and of the tensors

    def copy(self) -> "Watch":
        other = object.__new__(Watch)
        vars(other).update({name: copy.copy(x) for name, x in vars(self).items()})
        return other

    def add_root(self, root: Any) -> None:
        if id(root) not in self._seen:
            self.roots.append(root)
            self._follow([root])

    def add_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """Call it before the code runs, so that the code's own writes show as changes."""
        if (code, id(scope)) in self.functions:
            return
        self.functions[code, id(scope)] = scope
        names, global_names, imports = _names_in(code)
        found = [self._entry(scope, name) for name in global_names]
        found += [sys.modules.get(name) for name in imports]
        new: list[Any] = [name for name in (code, *names) if name not in self._names]
        self._names.update(new)
        for name in new:
            found += self._waiting.pop(name, ())
        for namespace, _ in self._namespaces:
            found += [self._entry(namespace, name) for name in new if name in namespace]
        self._follow(found)

    def holds(self) -> bool:
        """Whether everything is as it was when it was first met."""
        for scope, name, value in self._entries:
            if scope.get(name, _MISSING) is not value:
                return False
        if any(len(namespace) != length for namespace, length in self._namespaces):
            return False
        if not all(fingerprint.holds() for fingerprint in self._quick):
            self._quick, self._covered = [], (0, 0)
        mutable, layouts = self._mutable[self._covered[0] :], self._layouts[self._covered[1] :]
        if mutable or layouts:
            fingerprint = _Fingerprint(mutable, layouts)
            if not all(_layout(tensor) == layout for tensor, layout in layouts):
                return False
            if not all(_are_same(_contents(x), contents) for x, contents in mutable):
                return False
            self._cover(fingerprint)
        return True

    def settle(self) -> None:
        """For a watch that has only just been made, and so needs no first comparison."""
        self._cover(_Fingerprint(self._mutable, self._layouts))

    def description(self) -> tuple[list[Any], list[Any]]:
        """A list that equal states share, and the objects that it knows only by their ids."""
        numbers, known = {key: n for n, key in enumerate(self._seen)}, []
        described: list[Any] = [layout for _, layout in self._layouts]
        for x in self._seen.values():
            if type(x).__weakrefoffset__:
                known.append(x)
                described.append(id(x))
            else:
                described.append(x if isinstance(x, _CLOSED) else type(x))
                if isinstance(x, _WRAPPERS):
                    described += [_named(part, numbers) for part in gc.get_referents(x)]
        for _, contents in self._mutable:
            described.append([_named(x, numbers) for x in contents])
        described += [(name, _named(value, numbers)) for _, name, value in self._entries]
        return described, known

    def _cover(self, fingerprint: _Fingerprint) -> None:
        covered = len(self._mutable), len(self._layouts)
        self._quick, self._covered = [*self._quick, fingerprint], covered

    def _entry(self, namespace: Any, name: str) -> Any:
        value = namespace.get(name, _MISSING)
        self._entries.append((namespace, name, value))
        return value

    def _follow(self, pending: list[Any]) -> None:
        for x in pending:
            if _kind(type(x)) != "value" and id(x) not in self._seen:
                self._seen[id(x)] = x
                pending += self._open(x)
                if len(self._seen) > _MOST_OBJECTS:
                    raise CannotReplay("it can reach too many objects")

    def _open(self, x: Any) -> Iterable[Any]:
        """Note what the object holds. Returns what is to be followed now."""
        kind = _kind(type(x))
        if kind == "closed":
            return ()
        if kind == "cached":
            scope = getattr(getattr(x, "__wrapped__", None), "__globals__", {})
            if scope.get("__name__", "").partition(".")[0] not in _TRUSTED:
                raise CannotReplay("it can reach a cached function, whose results may change")
            return ()
        if kind == "opaque":
            raise CannotReplay(f"it can reach a {type(x).__name__}, whose state cannot be watched")
        if kind == "tensor":
            if x.layout != torch.strided or x.is_nested:
                raise CannotReplay("it can reach a tensor that is not dense")
            self.tensors[dispatch.storage_id(x)] = x
            self._layouts.append((x, _layout(x)))
            return ()
        if kind == "variable":
            return [self._entry(_Variable(x), "value")]
        if kind == "builtin":
            owner, module = x.__self__, getattr(x, "__module__", None)
            return [owner] if module is None and _kind(type(owner)) != "namespace" else ()
        if kind == "namespace":
            if isinstance(x, type) and _is_native(x):
                return ()
            namespace = vars(x)
            self._namespaces.append((namespace, len(namespace)))
            found = [
                self._entry(namespace, name) for name in list(namespace) if name in self._names
            ]
            return [*found, *getattr(x, "__bases__", ())] if isinstance(x, type) else found
        if kind == "wrapper":
            return gc.get_referents(x)
        contents = _contents(x)
        self._mutable.append((x, contents))
        if kind == "container":
            return contents
        found, parts = [type(x)], _parts(x)
        if kind == "function":
            found += self._when_named(x.__code__, *parts)
        else:
            found += parts
        for name, value in _attributes(x).items():
            if _kind(type(value)) != "value" and name not in recording.IDLE_TABLES:
                # A computed name can reach any attribute, so data is followed unasked.
                is_data = isinstance(value, dict | list | set | tuple | Tensor)
                is_part = isinstance(x, nn.Module) and _kind(type(value)) != "opaque"
                is_followed = (is_data or is_part) and name != "__annotations__"
                found += [value] if is_followed else self._when_named(name, value)
        return found

    def _when_named(self, name: Any, *values: Any) -> tuple[Any, ...]:
        if name in self._names:
            return values
        self._waiting[name] = (*self._waiting.get(name, ()), *values)
        return ()


class Trail:
    """What is left of a watch between two calls of `generate`. It keeps no weight alive."""

    def __init__(self, watch: Watch) -> None:
        self._roots = [weakref.ref(root) for root in watch.roots]
        self._functions = [(code, scope) for (code, _), scope in watch.functions.items()]
        self._described, known = self._search().description()
        self._known = [weakref.ref(x) for x in known]  # while they live, their ids are theirs

    def resume(self) -> Watch | None:
        """None if anything has changed."""
        if any(reference() is None for reference in self._known):
            return None
        try:
            watch = self._search()
        except CannotReplay:
            return None
        watch.settle()
        return watch if watch.description()[0] == self._described else None

    def _search(self) -> Watch:
        watch = Watch()
        for code, scope in self._functions:
            watch.add_code(code, scope)
        for root in self._roots:
            watch.add_root(root())
        return watch


@eager.per_class
def _kind(kind: type) -> str:
    if issubclass(kind, VALUES):
        return "value"
    is_ours = kind.__module__.startswith("attnfuse.") and not issubclass(
        kind, type | subclasses.Wrapper
    )
    if issubclass(kind, _CLOSED) or is_ours:
        return "closed"
    if issubclass(kind, Tensor):
        return "tensor" if kind in (Tensor, nn.Parameter) else "opaque"
    if issubclass(kind, type | types.ModuleType):
        return "namespace"
    if kind is contextvars.ContextVar:
        return "variable"
    if kind is _CACHED:
        return "cached"
    if kind is types.FunctionType:
        return "function"
    if issubclass(kind, types.BuiltinFunctionType | types.MethodWrapperType):
        return "builtin"
    if kind in _WRAPPERS or kind is torch.Size:
        return "wrapper"
    if kind in _CONTAINERS or kind in (OrderedDict, defaultdict):
        return "container"
    is_open = all(base in _OPEN_BASES for base in kind.__mro__ if _is_native(base))
    return "instance" if is_open else "opaque"


def _is_native(kind: type) -> bool:
    is_pybind = kind.__module__ == "pybind11_builtins"
    return is_pybind or not kind.__flags__ & _HEAP_TYPE or bool(kind.__flags__ & _IMMUTABLE_TYPE)


def _has_attributes(x: Any) -> bool:
    return bool(type(x).__dictoffset__) or isinstance(x, threading.local)


def _attributes(x: Any) -> dict[str, Any]:
    return direct.between_calls(vars(x)) if _has_attributes(x) else {}


def _parts(x: Any) -> list[Any]:
    """What an object holds apart from its attributes."""
    if type(x) is types.FunctionType:
        return [x.__code__, x.__defaults__, x.__kwdefaults__, *(x.__closure__ or ())]
    if type(x) is types.CellType:
        return gc.get_referents(x)
    if isinstance(x, dict):
        return [*dict.keys(x), *dict.values(x)] if type(x) is not OrderedDict else [*x, *x.values()]
    if isinstance(x, list | set | tuple | frozenset):
        return list(x)
    return [getattr(x, name, _MISSING) for name in _slots(type(x))]


@eager.per_class
def _slots(kind: type) -> tuple[str, ...]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return tuple(n for n, x in members if type(x) is types.MemberDescriptorType and n != "__dict__")


def _contents(x: Any) -> list[Any]:
    if _kind(type(x)) == "container":
        return _parts(x)
    attributes = _attributes(x)
    return [type(x), *_parts(x), *attributes, *attributes.values()]


def _are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _named(x: Any, numbers: dict[int, int]) -> Any:
    """An object that was not followed cannot be read, so only its type is noted."""
    if type(x) is str or x is None:
        return x
    return (type(x), x) if _kind(type(x)) == "value" else numbers.get(id(x), type(x))


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], ...]:
    """Those that may be attributes, those of globals, and those of imported modules."""
    steps = list(dis.get_instructions(code))
    constants = chain.from_iterable(x if type(x) is tuple else [x] for x in code.co_consts)
    texts = [x for x in constants if type(x) is str and x.isidentifier()]
    global_names = [x.argval for x in steps if x.opname.endswith("_GLOBAL")]
    imports = [x.argval for x in steps if x.opname == "IMPORT_NAME"]
    names = [x.argval for x in steps if x.opcode in dis.hasname and "GLOBAL" not in x.opname]
    return tuple(
        tuple(dict.fromkeys(x)) for x in ([code.co_name, *names, *texts], global_names, imports)
    )
