"""Each of these fails without `compat/faults/triton_interpreter.py`, in the versions it names."""

import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from attnfuse.compat.faults import triton_interpreter

pytestmark = pytest.mark.skipif(not triton_interpreter.ACTIVE, reason="Triton is compiling")


@triton.jit
def masked_by_a_scalar(out, count):
    lane = tl.arange(0, 4)
    tl.store(out + lane, 1.0, (tl.load(out + count) < 1.0) & (lane < 2))


@triton.jit
def increment(place):
    tl.store(place, tl.load(place) + 1)


@triton.jit
def looping(out, count):
    for _ in range(count):
        increment(out)


def run(kernel, count):
    out = torch.zeros(4)
    with triton_interpreter.mended():
        kernel[(1,)](out, count)
    return out.tolist()


def test_a_comparison_of_scalars_is_a_mask():
    assert run(masked_by_a_scalar, 3) == [1, 1, 0, 0]


def test_an_argument_bounds_a_loop():
    assert run(looping, 3) == [3, 0, 0, 0]


def test_the_language_is_patched_once_for_a_module(monkeypatch):
    patched, patch = [], interpreter._patch_lang
    monkeypatch.setattr(interpreter, "_patch_lang", lambda f: (patched.append(f), patch(f))[1])
    run(looping, 5)
    assert len(patched) == 1


def test_bfloat16_is_refused_unless_the_tests_mend_it(pytestconfig):
    assert triton_interpreter.computes_bf16()
    script = "from attnfuse.compat.faults import triton_interpreter as t; print(t.computes_bf16())"
    shown = subprocess.check_output([sys.executable, "-c", script], cwd=pytestconfig.rootpath)
    assert shown.split() == [b"False"]


@triton.jit
def _product(out, left, right):
    rows, depth = tl.arange(0, 16), tl.arange(0, 64)
    x = tl.load(left + rows[:, None] * 64 + depth)
    y = tl.load(right + depth[:, None] * 16 + rows)
    tl.store(out + rows[:, None] * 16 + rows, tl.dot(x, y))


def test_a_product_is_rounded_once():
    out, left, right = torch.empty(16, 16), torch.randn(16, 64), torch.randn(64, 16)
    with triton_interpreter.mended():
        _product[(1,)](out, left, right)
    assert torch.equal(out, (left.double() @ right.double()).float())
