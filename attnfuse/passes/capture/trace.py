"""A Dynamo graph as a timeline of ATen operations on versioned storages.

The trace is not functional: a view shares its parent's storage, and a write is an event in that
storage's history. What a tensor holds therefore depends on when it is read.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from attnfuse.compat import dispatch, dynamo, symints
from attnfuse.passes.reasons import Reason

OPAQUE = "opaque"  # the name of an op that stands for a node which could not be traced
PRODUCTS = {  # name: its two matrices
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
SOFTMAXES = ("_softmax", "_safe_softmax")


@contextmanager
def collecting(errors: list[Exception]) -> Iterator[None]:
    """An internal error ends the block and is noted, so that the rest of the graph is served."""
    try:
        yield
    except dynamo.RESTARTS:
        raise
    except Exception as error:
        errors.append(error)


@dataclass(eq=False)
class Storage:
    is_input: bool = False
    escapes: bool = False  # into an output, or into an opaque op
    requires_grad: bool = False
    roots: list[Value] = field(default_factory=list)  # several, if inputs alias each other
    writes: list[AtenOp] = field(default_factory=list)
    reads: list[AtenOp] = field(default_factory=list)

    def version(self, time: int) -> int:
        """How many writes come before."""
        return bisect_left(self.writes, time, key=attrgetter("time"))

    def writes_between(self, start: int, stop: int) -> list[AtenOp]:
        return self.writes[self.version(start) : self.version(stop)]


@dataclass(eq=False)
class Value:
    fake: torch.Tensor
    storage: Storage
    op: AtenOp | None = None  # what made it
    parent: Value | None = None  # what it is a view of
    node: fx.Node | None = None  # Dynamo's first name for it
    users: list[AtenOp] = field(default_factory=list)

    def __post_init__(self) -> None:
        # An in-place view changes the fake tensor later.
        self.sizes, self.strides = tuple(self.fake.shape), self.fake.stride()
        self.dtype, self.device = self.fake.dtype, self.fake.device
        if self.parent is None:
            self.storage.roots.append(self)

    @property
    def root(self) -> Value:
        return self if self.parent is None else self.parent.root

    def memory_order(self) -> list[int]:
        """The dimensions from outermost to innermost."""
        return memory_order(self.strides)


def memory_order(strides: tuple[Any, ...]) -> list[int]:
    hints = list(map(symints.guess_of, strides))
    return sorted(range(len(hints)), key=lambda dim: -hints[dim])


@dataclass(eq=False)
class AtenOp:
    name: str
    target: Any
    args: tuple[Any, ...]  # with Values for tensors
    kwargs: dict[str, Any]
    owner: fx.Node | None  # None for an op that a rewrite made
    grad_enabled: bool
    time: int = -1
    result: Any = None  # with Values for tensors
    outputs: list[Value] = field(default_factory=list)  # the Values that it made
    written: list[Value] = field(default_factory=list)
    # What Dynamo's node reads, where an idiom reads past it. Unless fused, that node still runs.
    bypassed: list[Value] = field(default_factory=list)
    why_opaque: Reason = Reason.UNTRACED

    @cached_property
    def inputs(self) -> list[Value]:
        return values_in((self.args, tuple(self.kwargs.values())))

    @cached_property
    def named(self) -> dict[str, Any]:
        """Every argument by its name in the schema, defaults included."""
        return {n: v for n, v, _ in dispatch.arguments(self.target, self.args, self.kwargs)}

    @property
    def is_view(self) -> bool:
        views = [value.parent is not None for value in self.outputs]
        return bool(views) and all(views) and not self.written

    @property
    def pure_name(self) -> str:
        """The name without the mark of an in-place op."""
        return (
            re.sub(r"^__i(\w+)__$", r"__\1__", self.name)
            if "__" in self.name
            else self.name.rstrip("_")
        )

    @property
    def cuts_gradient(self) -> bool:
        return self.name == "detach" or not self.grad_enabled

    def describe(self) -> str:
        """How the user spelled it."""
        target = self.target if self.owner is None else self.owner.target
        return getattr(target, "__name__", str(target))


@dataclass(eq=False)
class Trace:
    module: fx.GraphModule
    fake_mode: Any
    ops: list[AtenOp] = field(default_factory=list)
    results: dict[fx.Node, Any] = field(default_factory=dict)  # with Values for tensors
    values: dict[int, Value] = field(default_factory=dict)  # by the id of the fake tensor
    bodies: list[Trace] = field(default_factory=list)  # of checkpoints and other subgraphs
    shared: dict[Any, Any] = field(default_factory=dict)  # what the sites compute only once
    storages: dict[int, Storage] = field(default_factory=dict)  # by those of Dynamo's examples
    under_autocast: set[fx.Node] = field(default_factory=set)
    # The nodes inside `torch.func`, each with its transforms: "vmap", "grad" or "jvp".
    transforms: dict[fx.Node | None, list[str]] = field(default_factory=dict)
    is_replayed: bool = False  # a checkpoint's body, which backward runs again
    has_tangents: bool = False  # it may run under forward-mode differentiation

    def append(self, op: AtenOp) -> None:
        op.time = len(self.ops)
        self.ops.append(op)
        for value in dict.fromkeys(op.inputs):
            value.users.append(op)
            if not op.is_view:
                value.storage.reads.append(op)
        for value in op.written:
            value.storage.writes.append(op)

    def with_bodies(self) -> Iterator[Trace]:
        yield self
        for body in self.bodies:
            yield from body.with_bodies()


def values_in(tree: Any) -> list[Value]:
    if isinstance(tree, Value):
        return [tree]
    if isinstance(tree, tuple | list):
        return [value for item in tree for value in values_in(item)]
    return []


def map_tree(tree: Any, kind: Any, change: Any) -> Any:
    """Change the leaves of one type, in nested tuples, lists, dicts and slices."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, tuple | list):
        items = [map_tree(item, kind, change) for item in tree]
        if all(new is old for new, old in zip(items, tree)):
            return tree
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {key: map_tree(item, kind, change) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*map_tree((tree.start, tree.stop, tree.step), kind, change))
    return tree
