"""Checked work for the tests to run in unusual surroundings, some of them other processes."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from attnfuse.ir import text
from attnfuse.ir.build import axis
from attnfuse.ir.expr import apply
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Store, Update
from attnfuse.runtime import ops
from tests.kernels import programs, test_gradients
from tests.kernels.programs import BF16, E4M3, E5M2, F16, F32, MINIMUM, Shape

CPU = torch.device("cpu")
MIXED = [(1, 700), (0, 5), (66, 66), (5, 130), (0, 0), (1, 1), (1, 0), (3, 37)]


def write(dtype=F32):
    """A cache write, which is the quickest kernel to build."""
    tensors = {
        "cache": torch.zeros(9, 21).to(dtype),
        "new": Shape().randn(3, 21),
        "slots": torch.tensor([8, 0, 3]),
    }
    at, token, d = programs.reader(tensors), axis("token", 3), axis("d", 21)
    target = at("cache", apply(Op.CHECKED, at("slots", token), 9), d)
    store = Store((token, d), target, at("new", token, d))
    program = Update(tuple(programs.operands(tensors).values()), (store,))
    cache, new, slots = tensors.values()
    ops.kv_update(text.dumps(program), [cache], [new, slots], [])
    assert torch.equal(
        cache.float(), torch.zeros(9, 21).index_copy(0, slots, new.to(dtype).float())
    )


def essentials():
    """Prefill, decoding and their mixture in one kernel, on the path that each dtype takes."""
    programs.ragged(MIXED, BF16, size=32, group=3).check(CPU)
    for queries in (1, 70):
        programs.alibi(Shape(queries, size=43)).check(CPU)
    programs.paged(Shape(1, 301, heads=3, group=5, size=32)).check(CPU)


def odd_shapes():
    essentials()
    for dtype in (F32, F16):
        programs.ragged(MIXED, dtype, page=5, size=11, spare=0).check(CPU)
    programs.ragged(MIXED, BF16, invariant=True, size=40).check(CPU)
    for queries, keys in ((1, 1), (1, 1025), (5, 63), (67, 129)):
        n = Shape(queries, keys + 4 * (queries > 1), size=24, value_size=7)
        for variant in (programs.soft_cap, programs.relative_table, programs.bias):
            variant(n).check(CPU)
        programs.added_mask(n, MINIMUM, empty_rows=True).check(CPU)
        programs.split_head(Shape(queries, n.keys, size=24)).check(CPU)
        for storage in (E4M3, E5M2):
            programs.fp8(Shape(queries, n.keys, size=96, dtype=BF16), storage).check(CPU)
    for keys in (5, 131):
        programs.keys_innermost(programs.causal(Shape(3, keys, size=19))).check(CPU)
    programs.segments(Shape(3, 101, size=17)).check(CPU)
    test_gradients.check(programs.ragged(MIXED[1:5], size=11), CPU)
    test_gradients.check(programs.relative_table(Shape(67, 129, size=33, dtype=BF16)), CPU)
    for dtype in (F32, BF16, F16, E4M3, E5M2):
        write(dtype)


def start(workload, **variables):
    """Run one of these functions in a new process, where a warning of attnfuse's is an error."""
    code = f"from {__name__} import {workload.__name__} as run; run()"
    return subprocess.Popen(
        [sys.executable, "-W", "error:attnfuse:RuntimeWarning", "-c", code],
        cwd=Path(__file__).parents[3],
        env=os.environ | variables,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
