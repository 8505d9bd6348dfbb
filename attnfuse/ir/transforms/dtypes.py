"""A stored program, for the tensors that it is given after `.bfloat16()` or under autocast."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from attnfuse.ir.build import load
from attnfuse.ir.expr import Expr, Operand
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import FLOAT_DTYPES, Program
from attnfuse.ir.traversal import rewrite

P = TypeVar("P", bound=Program)


def for_dtypes(program: P, dtypes: Sequence[torch.dtype]) -> P:
    """A kernel widens each of these floats as it loads it, so one may stand for another."""
    changed = {
        operand: Operand(operand.name, dtype)
        for operand, dtype in zip(program.operands, dtypes)
        if dtype != operand.dtype and dtype in FLOAT_DTYPES and operand.dtype in FLOAT_DTYPES
    }
    if not changed:
        return program

    def reloaded(node: Expr) -> Expr | None:
        is_changed = node.op == Op.LOAD and node.value in changed
        return load(changed[node.value], *node.args) if is_changed else None

    operands = tuple(changed.get(operand, operand) for operand in program.operands)
    return replace(program.map(lambda x: rewrite(x, reloaded)), operands=operands)
