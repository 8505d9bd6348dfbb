"""One summary of each mask for the whole graph, shared by the layers that use it."""

from dataclasses import replace

import torch

from attnfuse.ir import build, text
from attnfuse.ir.expr import Expr, Operand
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import KEY_TILE, Summary
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.ir.traversal import find, rewrite
from attnfuse.passes.capture.trace import Value
from attnfuse.passes.recognise.operands import Call, Operands

_TOO_SHORT = 2 * KEY_TILE  # a summary would cost more than it saves


def summary_for(call: Call, operands: Operands) -> Value | None:
    site = call.program
    summary = visibility(site).summary
    if summary is None or (site.key.size.is_const() and site.key.size.value <= _TOO_SHORT):
        return None
    # Only what the mask uses may tell two layers apart. A call needs a tensor for its device.
    used = list(dict.fromkeys(node.value for node in summary.loads))
    params = [node.value for node in find(Op.PARAM, *summary.expressions)]
    values = [call.values[site.operands.index(operand)] for operand in used]
    renamed = {old: Operand(f"mask{n or ''}", old.dtype) for n, old in enumerate(used)}

    def rename(node: Expr) -> Expr | None:
        if node.op == Op.PARAM:
            return build.param(params.index(node.value))
        return build.load(renamed[node.value], *node.args) if node.op == Op.LOAD else None

    compact: Summary = summary.map(lambda x: rewrite(x, rename))
    source = text.dumps(replace(compact, operands=tuple(renamed.values()) or (_ANCHOR,)))
    sizes = tuple(call.ints[n] for n in params)
    ints = [operands.space.sizes.symint(size) for size in sizes]

    def summarize(*tensors: torch.Tensor) -> torch.Tensor:
        given = [t.detach() for t in tensors]
        given = given or [torch.zeros((), dtype=_ANCHOR.dtype, device=operands.device)]
        return torch.ops.attnfuse.mask_summary(source, given, ints, True)

    return operands.shared(summarize, *values, key=(source, sizes, operands.device))


_ANCHOR = Operand("device", torch.float32)
