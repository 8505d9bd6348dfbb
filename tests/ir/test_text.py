"""Programs through print and parse. Whatever else arrives as text is refused."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attnfuse.errors import ProgramError
from attnfuse.ir import text
from attnfuse.ir.build import axis, dot, load, param
from attnfuse.ir.expr import Operand, apply, const
from attnfuse.ir.primitives import PRIMITIVES
from attnfuse.ir.program import Layout, Site
from attnfuse.runtime import lowerings, ops
from tests.generated.budget import examples

Q, IDS = Operand("q", torch.float32), Operand("ids", torch.int64)
i, j, d, e = axis("i", param(0)), axis("j", param(0)), axis("d", 4), axis("e", 4)
LEAVES = {
    "f": st.floats(width=32).map(const) | st.just(load(Q, i, 0)),
    "i": st.integers(-(2**63), 2**63 - 1).map(const) | st.sampled_from([i, j, load(IDS, j)]),
    "b": st.booleans().map(const) | st.just(j <= i),
}


@st.composite
def expressions(draw, kind, depth):
    if depth == 0 or draw(st.integers(0, 4)) == 0:
        return draw(LEAVES[kind])
    spellings = [
        (primitive, primitive.signature.replace("n", shared).replace("a", shared))
        for primitive in PRIMITIVES.values()
        for shared in ("if" if "n" in primitive.signature else "bif")
    ]
    op, signature = draw(st.sampled_from([s for s in spellings if s[1][-1] == kind]))
    return apply(op, *(draw(expressions(letter, depth - 1)) for letter in signature[:-2]))


def site(term):
    score = dot(d, load(Q, i, d), load(Q, j, d)) + term
    out = Layout((param(0), e.size), (i, e))
    axes = {"batch": (), "rows": (i,), "key": j, "feature": e}
    parts = {"score": score, "value": load(Q, j, e), "dtype": torch.float32, "out": out}
    return Site((Q, IDS), **axes, **parts)


@examples(200, 5000)
@given(expressions("f", 5))
def test_a_program_survives_print_and_parse(term):
    assert text.loads(text.dumps(site(term))) == site(term)


@examples(300, 10_000)
@given(expressions("f", 2), st.data())
def test_damaged_text_is_refused_or_is_a_valid_program(term, data):
    source = text.dumps(site(term))
    start = data.draw(st.integers(0, len(source)))
    scrap = data.draw(st.text(max_size=3) | st.sampled_from(source.split()))
    damaged = source[:start] + scrap + source[start + data.draw(st.integers(0, 5)) :]
    try:
        program = text.loads(damaged)
    except ProgramError:
        return
    assert text.loads(text.dumps(program)) == program


@pytest.mark.parametrize(
    "old, new",
    [
        ("q = tensor", "q); int x; (q = tensor"),
        ("ids", "ïds"),
        ("dot(", "__import__("),
        ("value=", "value=lambda: "),
        ("key=j", "key='j'"),
        ("key=j", "key=i"),
        ("+ 1.0", "+ " + "-(" * 5000 + "1.0" + ")" * 5000),
        ("+ 1.0", "+ 1.0\0"),
    ],
    ids=range(8),
)
def test_malformed_text_never_reaches_a_compiler(old, new, monkeypatch):
    monkeypatch.setattr(lowerings, "lowering", lambda name: pytest.fail("a lowering was asked"))
    source = text.dumps(site(const(1.0)))
    assert old in source
    with pytest.raises(ProgramError):
        ops.attention(source.replace(old, new), [torch.ones(3, 4), torch.ones(3).long()], [3], None)
