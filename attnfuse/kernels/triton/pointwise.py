"""Index checks, cache writes and mask summaries: their generated code and their launches."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Program, Store, Summary, Update
from attnfuse.ir.transforms.checks import Check, checks, index_error
from attnfuse.ir.traversal import find
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import Tensors
from attnfuse.kernels.triton import lengths, runtime
from attnfuse.kernels.triton.device import pointwise
from attnfuse.kernels.triton.facts import NARROW, Facts
from attnfuse.kernels.triton.printer import Function, Module, Point, batch_entry, extent
from attnfuse.kernels.triton.runtime import Launch, SlotFiller, Static
from attnfuse.kernels.triton.target import Target

_BLOCK = 1024  # elements to a program: eight for each thread, a vector load of halves
_SUMMARY_BLOCKS = 32
_ASSERTING = {"debug": True, "sanitize_overflow": False}  # assertions need `debug`


class _Jobs:
    """Grids of axes, each with a generated body, for one launch."""

    def __init__(
        self, program: Program, geometry: Geometry, target: Target, varying: Sequence[Expr]
    ) -> None:
        self.module = Module(program.operands, geometry, target, varying)
        self._extents: list[tuple[Expr, Expr]] = []
        self._constants: list[dict[str, Any]] = []
        self.static = cache(self._make_static)

    def add(self, axes: Sequence[Expr], body: Callable[[Function], None], **constants: Any) -> None:
        module, n, outer, inner = self.module, len(self._constants), axes[:-1], axes[-1:]
        self._extents.append((extent(outer), extent(inner)))
        module.define(f"counts_{n}", [], self._extents[n])
        module.define_positions(f"outer_{n}", outer)
        module.define_positions(f"inner_{n}", inner)
        body(module.function(f"run_{n}", Point("outer", (*outer,)), Point("inner", (*inner,))))
        # Each block shape compiles to a binary of its own, so there are few.
        across = 256 if outer else _BLOCK
        if module.varying.isdisjoint(find(Op.PARAM, extent(inner))):
            across = module.ask(Facts.first_that_holds, extent(inner), (1, 16, 64, 128)) or across
        self._constants.append({"OUTER": _BLOCK // across, "INNER": across, **constants})

    def holds_anything(self, axes: Sequence[Expr]) -> bool:
        return self.module.ask(Facts.is_positive, extent(axes))

    def bind(self, facts: Facts) -> tuple[int, SlotFiller, Static]:
        """The programs of a launch, and its arguments."""
        blocks = 0
        for (outer, inner), job in zip(self._extents, self._constants):
            down, across = (
                -(-facts.number(outer) // job["OUTER"]),
                -(-facts.number(inner) // job["INNER"]),
            )
            blocks = max(blocks, down * across)
        return blocks, SlotFiller(self.module, facts), self.static(blocks * _BLOCK >= NARROW)

    def _make_static(self, wide: bool) -> Static:
        code, names = runtime.load(self.module.source()), ("counts", "outer", "inner", "run")
        jobs = tuple(
            Static(**{name: getattr(code, f"{name}_{n}") for name in names}, **own)
            for n, own in enumerate(self._constants)
        )
        asserts, dtype = not self.module.target.interpreted, tl.int64 if wide else tl.int32
        return Static(jobs=jobs, JOBS=len(jobs), INDEX_DTYPE=dtype, ASSERTS=asserts)


class _CheckJobs(_Jobs):
    def __init__(self, geometry: Geometry, program: Program, target: Target) -> None:
        super().__init__(program, geometry, target, find(Op.PARAM, *program.expressions))
        self.nodes = []
        for check in checks(program):
            axes = find(Op.AXIS, check.fails, check.index)
            if not self.module.ask(Facts.is_redundant, check.node) and self.holds_anything(axes):
                # The message is part of the binary, so it holds no name and no size.
                message = "attnfuse: an index is out of range"
                self.add(axes, partial(self._print, check), MESSAGE=message)
                self.nodes.append(check.node)

    @staticmethod
    def _print(check: Check, function: Function) -> None:
        function.returns([function(check.fails), function(check.index)])


class _StoreJobs(_Jobs):
    def __init__(self, geometry: Geometry, update: Update, target: Target) -> None:
        tokens = find(Op.PARAM, *(axis for store in update.stores for axis in store.axes[:-1][:1]))
        super().__init__(update, geometry, target, tokens)
        for store in update.stores:
            if self.holds_anything(store.axes):
                self.add(store.axes, partial(self._print, store))

    @staticmethod
    def _print(store: Store, function: Function) -> None:
        function.store(store.target, store.value, store.when)


class Checks:
    """Verifies a program's checks: by an assertion on a GPU, and by raising in the interpreter."""

    def __init__(self, program: Program, geometry: Geometry, target: Target) -> None:
        self._geometry, self._asserts, self._nodes = geometry, not target.interpreted, []
        if checks(program):
            jobs, facts = runtime.printed(_CheckJobs, geometry, program, target)
            self._nodes = jobs.nodes
        if self._nodes:
            self._blocks, self._arguments, self._static = jobs.bind(facts)

    def __call__(self, tensors: Tensors) -> None:
        if not self._nodes:
            return
        device, report = self._geometry.device, None
        if not self._asserts:
            report = torch.zeros(len(self._nodes), 2, dtype=torch.int64, device=device)
        arguments = (self._arguments(tensors), report, self._static)
        runtime.run([Launch(pointwise.verify, (self._blocks,), arguments, _ASSERTING)], device)
        for check, (failed, index) in zip(self._nodes, [] if report is None else report.tolist()):
            if failed:
                raise index_error(check, self._geometry.ints, index)


class Writes:
    def __init__(self, update: Update, geometry: Geometry, target: Target) -> None:
        self.checks, self._device = Checks(update, geometry, target), geometry.device
        jobs, facts = runtime.printed(_StoreJobs, geometry, update, target)
        self.module, (self._blocks, self._arguments, self._static) = jobs.module, jobs.bind(facts)

    def __call__(self, tensors: Tensors) -> None:
        self.checks(tensors)
        if self._blocks:
            arguments = (self._arguments(tensors), self._static)
            runtime.run([Launch(pointwise.write, (self._blocks,), arguments)], self._device)


class SummaryCode:
    def __init__(self, geometry: Geometry, summary: Summary, target: Target) -> None:
        self.module = module = Module(summary.operands, geometry, target)
        lengths.hide(summary, module)
        entry = batch_entry(summary.batch)
        module.define_entry(summary.batch, extent(summary.rows), summary.key.size)
        module.define_positions("rows", summary.rows, entry)
        points = [entry, Point("rows", summary.rows), Point("keys", (summary.key,))]
        module.define("conditions", points, [summary.visible, ~summary.unmasked])
        code = runtime.load(module.source())
        self.static = cache(lambda blocks: Static(code, BLOCKS=blocks))


class Summaries:
    def __init__(self, summary: Summary, geometry: Geometry, target: Target) -> None:
        self.checks, self._device = Checks(summary, geometry, target), geometry.device
        self._rows = math.prod(map(geometry.size, summary.rows))
        code, facts = runtime.printed(SummaryCode, geometry, summary, target)
        self.module, self._arguments = code.module, SlotFiller(code.module, facts)
        self._blocks = 1 if self._rows == 1 else _SUMMARY_BLOCKS
        self._static = code.static(self._blocks)

    def launches(self, tensors: Tensors, result: Tensor) -> list[Launch]:
        if not result.numel():
            return []
        entries, blocks, tiles = result.shape
        grid = (entries * -(-blocks // self._blocks) * tiles,)
        rows_each = -(-self._rows // blocks)
        arguments = (self._arguments(tensors), result, blocks, rows_each, tiles, self._static)
        return [Launch(pointwise.summarise, grid, arguments)]

    def __call__(self, tensors: Tensors, result: Tensor) -> None:
        self.checks(tensors)
        runtime.run(self.launches(tensors, result), self._device)
