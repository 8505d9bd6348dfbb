"""The numbers that change from call to call, and are kept from Triton's specialisation.

Triton compiles another binary when an integer argument becomes 1 or a multiple of 16. As a cache
grows, that would stop a reply for seconds, several times.
"""

from collections.abc import Sequence

from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site, Summary
from attnfuse.ir.traversal import find, walk
from attnfuse.kernels.triton.facts import Facts
from attnfuse.kernels.triton.printer import Module


def hide(program: Site | Summary, module: Module) -> None:
    """The lengths, and the strides of masks, which follow from the lengths."""
    inner, is_ragged = [*program.batch[1:], *program.rows[1:]], False
    if isinstance(program, Site):
        inner += [program.feature, *(product.args[0] for product in program.products)]
        is_ragged = program.query_count is not None or program.key_count is not None
        masks = _loads_by_key(program.key, [program.score, program.weight])
    else:
        masks = _loads_by_key(program.key, [program.visible, program.unmasked])
    # A whole tile of a mask or a bias is loaded in vectors only if its alignment is known.
    queries = [one for one in program.rows[:1] if any(one in mask.axes for mask in masks)]
    loads_tiles = any(not module.ask(Facts.is_one, one.size) for one in queries)
    if is_ragged or not loads_tiles:
        module.varying |= set(find(Op.PARAM, *program.expressions)) - set(find(Op.PARAM, *inner))
    if not loads_tiles:
        module.varying_strides |= {mask.value for mask in masks}


def _loads_by_key(key: Expr, roots: Sequence[Expr]) -> list[Expr]:
    """Those outside the products."""
    nodes = walk(*roots, stop=lambda node: node.op == Op.DOT)
    return [node for node in nodes if node.op == Op.LOAD and key in node.axes]
