"""Index checks, cache writes and mask summaries: their generated code and their launches."""

import math
from collections.abc import Callable, Sequence
from functools import partial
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
from attnfuse.kernels.triton import runtime
from attnfuse.kernels.triton.device import pointwise
from attnfuse.kernels.triton.printer import NARROW, Function, Module, Point, batch_entry, extent
from attnfuse.kernels.triton.runtime import Launch, SlotFiller, Static
from attnfuse.kernels.triton.target import Target

_BLOCK = 1024  # elements to a program: eight for each thread, a vector load of halves
_SUMMARY_BLOCKS = 32


class _Jobs:
    """Boxes of axes, each with a generated body, for one launch."""

    def __init__(self, program: Program, geometry: Geometry, target: Target) -> None:
        self.module = Module(program.operands, geometry, target)
        self.blocks = self._elements = 0
        self._constants: list[dict[str, Any]] = []

    def add(self, axes: Sequence[Expr], body: Callable[[Function], None], **constants: Any) -> bool:
        """Whether the box holds anything."""
        module, n, outer, inner = self.module, len(self._constants), axes[:-1], axes[-1:]
        height, width = (math.prod(map(module.geometry.size, part)) for part in (outer, inner))
        if not height * width:
            return False
        module.define(f"counts_{n}", [], [extent(outer), extent(inner)])
        module.define_positions(f"outer_{n}", outer)
        module.define_positions(f"inner_{n}", inner)
        body(module.function(f"run_{n}", Point("outer", (*outer,)), Point("inner", (*inner,))))
        # Each block shape compiles to a binary of its own, so there are few.
        across = next(
            (size for size in (1, 16, 64, 128) if width <= size), 256 if outer else _BLOCK
        )
        down = _BLOCK // across
        self._constants.append({"OUTER": down, "INNER": across, **constants})
        self.blocks = max(self.blocks, -(-height // down) * -(-width // across))
        self._elements = max(self._elements, height * width)
        return True

    def finish(self, **constants: Any) -> tuple[SlotFiller, Static]:
        code = runtime.load(self.module.source())
        names = ("counts", "outer", "inner", "run")
        jobs = tuple(
            Static(**{name: getattr(code, f"{name}_{n}") for name in names}, **own)
            for n, own in enumerate(self._constants)
        )
        wide = max(self._elements, self.blocks * _BLOCK) >= NARROW
        static = Static(
            jobs=jobs, JOBS=len(jobs), INDEX_DTYPE=tl.int64 if wide else tl.int32, **constants
        )
        return SlotFiller(self.module), static


class Checks:
    """Verifies a program's checks: by an assertion on a GPU, and by raising in the interpreter."""

    def __init__(self, program: Program, geometry: Geometry, target: Target) -> None:
        self._geometry, self._asserts = geometry, not target.interpreted
        self._jobs = jobs = _Jobs(program, geometry, target)
        self._checks = []
        for check in checks(program):
            axes, body = find(Op.AXIS, check.fails, check.index), partial(self._print, check)
            # The message is part of the binary, so it holds no name and no size.
            message = "attnfuse: an index is out of range"
            if not jobs.module.is_redundant(check.node) and jobs.add(axes, body, MESSAGE=message):
                self._checks.append(check.node)
        if self._checks:
            self._arguments, self._static = jobs.finish(ASSERTS=self._asserts)

    @staticmethod
    def _print(check: Check, function: Function) -> None:
        function.returns([function(check.fails), function(check.index)])

    def launches(self, tensors: Tensors, report: Tensor | None = None) -> list[Launch]:
        if not self._checks:
            return []
        arguments = (self._arguments(tensors), report, self._static)
        options = {"debug": True, "sanitize_overflow": False}  # assertions need `debug`
        return [Launch(pointwise.verify, (self._jobs.blocks,), arguments, options)]

    def __call__(self, tensors: Tensors) -> None:
        device = self._geometry.device
        if self._asserts:
            runtime.run(self.launches(tensors), device)
        elif self._checks:
            report = torch.zeros(len(self._checks), 2, dtype=torch.int64, device=device)
            runtime.run(self.launches(tensors, report), device)
            for check, (failed, index) in zip(self._checks, report.tolist()):
                if failed:
                    raise index_error(check, self._geometry.ints, index)


class Writes:
    def __init__(self, update: Update, geometry: Geometry, target: Target) -> None:
        self.checks, self._device = Checks(update, geometry, target), geometry.device
        self._jobs = _Jobs(update, geometry, target)
        for store in update.stores:
            self._jobs.add(store.axes, partial(self._print, store))
        self.source = self._jobs.module.source()
        self._arguments, self._static = self._jobs.finish()

    @staticmethod
    def _print(store: Store, function: Function) -> None:
        function.store(store.target, store.value, store.when)

    def launches(self, tensors: Tensors) -> list[Launch]:
        blocks, arguments = self._jobs.blocks, (self._arguments(tensors), self._static)
        return [Launch(pointwise.write, (blocks,), arguments)] if blocks else []

    def __call__(self, tensors: Tensors) -> None:
        self.checks(tensors)
        runtime.run(self.launches(tensors), self._device)


class Summaries:
    def __init__(self, summary: Summary, geometry: Geometry, target: Target) -> None:
        self.checks, self._device = Checks(summary, geometry, target), geometry.device
        self._rows = math.prod(map(geometry.size, summary.rows))
        module = Module(summary.operands, geometry, target)
        entry = batch_entry(summary.batch)
        module.define_entry(summary.batch, extent(summary.rows), summary.key.size)
        module.define_positions("rows", summary.rows, entry)
        points = [entry, Point("rows", summary.rows), Point("keys", (summary.key,))]
        module.define("conditions", points, [summary.visible, ~summary.unmasked])
        self.source, self._arguments = module.source(), SlotFiller(module)
        self._blocks = 1 if self._rows == 1 else _SUMMARY_BLOCKS
        self._static = Static(runtime.load(self.source), BLOCKS=self._blocks)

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
