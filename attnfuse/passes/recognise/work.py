"""A rewrite never multiplies the work.

A kernel computes a score again for each axis that only its values span, as when one map weighs a
batch of values, and computes every product of a score at every key.
"""

import math
from collections.abc import Sequence

from attnfuse.ir.integers import value_of
from attnfuse.passes.capture.trace import PRODUCTS, AtenOp
from attnfuse.passes.indexing.sizes import Sizes
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.operands import Call
from attnfuse.passes.recognise.rows import STATISTICS
from attnfuse.passes.recognise.rules.reductions import matrices

# The time of a softmax for one score, in multiply-adds: in a kernel, and in passes over memory.
_FUSED_SOFTMAX, _PLAIN_SOFTMAX = 32, 128
_MOST = 1.5  # the estimate is no finer than this


def require_no_more_work(sizes: Sizes, calls: Sequence[Call], replaced: set[AtenOp]) -> None:
    """`replaced` holds the products, softmaxes and statistics that the calls stand in for."""
    ours = sum(_of_kernel(sizes, call) for call in calls)
    eager = sum(_of_op(sizes, op) for op in replaced)
    if ours > _MOST * eager:
        raise Decline(Reason.MORE_WORK, ours / eager)


def _of_op(sizes: Sizes, op: AtenOp) -> int:
    each = sizes.examples(matrices(op)[0].sizes)[-1] if op.name in PRODUCTS else _PLAIN_SOFTMAX
    largest = op.args[0] if op.name in STATISTICS else (op.outputs or op.written)[0]
    return math.prod(sizes.examples(largest.sizes)) * each


def _of_kernel(sizes: Sizes, call: Call) -> int:
    site, ints = call.program, sizes.examples(call.ints)
    scores = math.prod(value_of(axis.size, ints) for axis in (*site.batch, *site.rows, site.key))
    features = (site.feature, *(product.args[0] for product in site.products))
    return scores * (_FUSED_SOFTMAX + sum(value_of(axis.size, ints) for axis in features))
