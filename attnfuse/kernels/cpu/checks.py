"""The struct that verifies one of a program's checks."""

from attnfuse.ir.build import axis
from attnfuse.ir.expr import apply
from attnfuse.ir.integers import is_size
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Program, Site
from attnfuse.ir.transforms.checks import Check
from attnfuse.ir.traversal import find, substitute
from attnfuse.kernels.cpu.addresses import ENTRY, LANE
from attnfuse.kernels.cpu.arguments import Arguments
from attnfuse.kernels.cpu.printer import Struct, product


def check_struct(
    name: str, check: Check, program: Program, arguments: Arguments, width: int
) -> Struct:
    node, counts = check.node, dict(check.counts)
    lane = next(iter(counts), (find(Op.AXIS, node) or [axis("once", 1)])[-1])
    if isinstance(program, Site) and program.key in node.axes:
        lane = program.key
    outer = [one for one in find(Op.AXIS, node, *counts.values()) if one is not lane]
    length = apply(Op.MIN, counts.pop(lane), lane.size) if lane in counts else lane.size

    # What depends on the lane only through `lane // page` needs one look for each page.
    for quotient in find(Op.FLOORDIV, node):
        dividend, page = quotient.args
        if dividend is lane and is_size(page):
            pages = axis("<pages>", (lane.size + page - 1) // page)
            coarse = substitute(node, {quotient: pages})
            if lane not in coarse.axes and arguments.assume_of(page, _is_modest):
                node, lane = coarse, pages
                length = (apply(Op.MAX, length, 0) + page - 1) // page
                break

    struct = Struct(name, arguments, width, dict.fromkeys(outer, ENTRY) | {lane: LANE})
    entry = struct.stage("Entry", "entry", outer, None)
    struct.returns("entries", product(one.size for one in outer))
    struct.returns("length", length, entry)
    struct.returns("outside", Check(node, counts).fails, entry, lane)
    struct.returns("index", node.args[0], entry, lane)
    return struct


def _is_modest(page: int) -> bool:
    return 0 < page < 2**31
