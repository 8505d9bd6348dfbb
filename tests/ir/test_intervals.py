"""Each rule of the interval arithmetic holds its primitive's results, and both kinds agree."""

import itertools
import random

import pytest

from attnfuse.ir.expr import apply, const
from attnfuse.ir.intervals import NUMERIC, SYMBOLIC
from attnfuse.ir.primitives import Op

# Exact in float32, so only a transcendental function rounds.
POINTS = {"b": [False, True], "i": [-7, -2, 0, 1, 3, 8], "f": [-4.0, -0.5, 0.0, 0.25, 2.0]}


def points_of(op, position, letter, kind):
    points = POINTS[kind if letter in "na" else letter]
    is_positive = op == Op.LOG or (op in (Op.DIV, Op.FLOORDIV) and position == 1)
    return [x for x in points if x > 0 or not is_positive]


@pytest.mark.parametrize("kind", "if")
@pytest.mark.parametrize("op", NUMERIC, ids=str)
def test_the_bounds_are_the_least_and_the_most_result(op, kind):
    letters, draw = op.signature.partition(">")[0], random.Random(0)
    domains = [points_of(op, n, letter, kind) for n, letter in enumerate(letters)]
    for _ in range(12):
        args = [tuple(sorted(draw.choices(domain, k=2))) for domain in domains]
        inside = [[x for x in xs if low <= x <= high] for xs, (low, high) in zip(domains, args)]
        results = [apply(op, *point).value for point in itertools.product(*inside)]
        expected = pytest.approx([float(min(results)), float(max(results))], rel=1e-6)
        assert list(map(float, NUMERIC[op](*args))) == expected, args
        symbolic = SYMBOLIC[op](*(tuple(map(const, arg)) for arg in args))
        assert [float(bound.value) for bound in symbolic] == expected, args
