"""The struct that verifies one entry of `Program.checks`."""

from attnfuse.ir.build import all_of, apply, axis
from attnfuse.ir.expr import Expr, find, substitute
from attnfuse.ir.integers import is_size
from attnfuse.ir.program import Program, Site
from attnfuse.kernels.cpu.addresses import ENTRY, LANE
from attnfuse.kernels.cpu.arguments import Arguments
from attnfuse.kernels.cpu.printer import Struct, product


def check_struct(
    name: str, check: Expr, program: Program, arguments: Arguments, width: int
) -> Struct:
    index, size = check.args
    axes = find("axis", check) or [axis("once", 1)]
    counts: dict[Expr, Expr] = {}
    lane = axes[-1]
    if isinstance(program, Site):
        pairs = zip((program.key, *program.rows[:1]), (program.key_count, program.query_count))
        counts = {one: count for one, count in pairs if count is not None and one in axes}
        lane = program.key if program.key in axes else next(iter(counts), lane)
    outer = [one for one in find("axis", check, *counts.values()) if one is not lane]
    length = apply("min", counts.pop(lane), lane.size) if lane in counts else lane.size
    counted = all_of(one < count for one, count in counts.items())

    # What depends on the lane only through `lane // page` needs one look for each page.
    for quotient in find("floordiv", check):
        dividend, page = quotient.args
        if dividend is lane and is_size(page):
            pages = axis("<pages>", (lane.size + page - 1) // page)
            coarse = [substitute(x, {quotient: pages}) for x in (index, size)]
            if all(lane not in x.axes for x in coarse) and arguments.assume_of(page, _is_modest):
                (index, size), lane = coarse, pages
                length = (apply("max", length, 0) + page - 1) // page
                break

    struct = Struct(name, arguments, width, dict.fromkeys(outer, ENTRY) | {lane: LANE})
    entry = struct.stage("Entry", "entry", outer, None)
    struct.returns("entries", product(one.size for one in outer))
    struct.returns("length", length, entry)
    struct.returns("outside", counted & ((index < 0) | (index >= size)), entry, lane)
    struct.returns("index", index, entry, lane)
    return struct


def _is_modest(page: int) -> bool:
    return 0 < page < 2**31
