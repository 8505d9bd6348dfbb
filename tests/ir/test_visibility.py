"""A key that counts as hidden never scores above the ceiling, in any chain of masks."""

import itertools
import math

import torch

from attnfuse.ir import build
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import Operand, apply, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.transforms.visibility import ceiling_unless, hidden_unless

ROW, KEY, FEATURE = build.axis("i", 6), build.axis("j", 12), build.axis("d", 2)
Q, K, BIAS = (Operand(name, torch.float32) for name in ("q", "k", "bias"))
LOWEST = torch.finfo(torch.float32).min


def steps(keep):
    """Each takes the scores so far."""
    fills = (-math.inf, LOWEST, -1e4, -5.0)
    return [
        *(lambda s, fill=fill: where(keep, s, fill) for fill in fills),
        *(lambda s, fill=fill: s + where(keep, 0.0, fill) for fill in fills),
        lambda s: s + where(keep, where(KEY < 9, 0.0, -math.inf), LOWEST),
        lambda s: s + build.load(BIAS, (KEY + ROW) % 12),
        lambda s: s / 16.0,
        lambda s: apply(Op.MAX, s, -2e3),
        lambda s: apply(Op.ROUND_BF16, s),
    ]


def test_no_hidden_key_is_above_its_ceiling():
    tensors = {Q: torch.randn(6, 2), K: torch.randn(12, 2), BIAS: torch.randn(12) * 1e4}
    at = Evaluator((ROW, KEY, FEATURE), tensors, [], torch.device("cpu"))
    product = build.dot(FEATURE, build.load(Q, ROW, FEATURE), build.load(K, KEY, FEATURE))
    hiding = 0
    for first, second, third in itertools.product(*map(steps, (KEY <= ROW, KEY % 2 < 1, KEY > 2))):
        score = third(second(first(product)))
        for condition in hidden_unless(score, KEY)[0]:
            is_low = at(score) <= ceiling_unless(score, KEY, condition)
            assert (at(condition) | is_low).all(), score
            hiding += 1
    assert hiding > 2000
