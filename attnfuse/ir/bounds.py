"""The proof, by intervals, that a program stays inside its tensors."""

from collections.abc import Sequence

from attnfuse.errors import ProgramError
from attnfuse.ir import limits
from attnfuse.ir.integers import intervals, value_of
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Program, Site
from attnfuse.ir.reductions import MOST_PLACES
from attnfuse.ir.text import show
from attnfuse.ir.transforms.checks import index_error


def check_bounds(program: Program, sizes: Sequence[Sequence[int]], ints: Sequence[int]) -> None:
    """Raise unless no access of the program can leave operands of these sizes."""
    lengths = {axis: value_of(axis.size, ints) for axis in program.axes}
    empty = {axis for axis, length in lengths.items() if length == 0}
    for axis, length in lengths.items():
        if length < 0:
            raise ProgramError(f"attnfuse: axis {axis.value} has a negative size")
    shapes = dict(zip(program.operands, sizes))
    accesses = [(node.value.name, node.args, shapes[node.value]) for node in program.loads]
    if isinstance(program, Site):
        for feature in (program.feature, *(product.args[0] for product in program.products)):
            limits.check("head size", value_of(feature.size, ints))
        if program.reducer.reads_keys and lengths[program.key] > MOST_PLACES:
            raise ProgramError(f"attnfuse: a maximum's place needs at most {MOST_PLACES} keys")
        layouts = [layout for layout in (program.out, program.stats) if layout is not None]
        accesses += [("the result", part.index, tuple(part.sizes(ints))) for part in layouts]
    known = intervals([entry for _, index, _ in accesses for entry in index], ints)
    for name, index, shape in accesses:
        if len(index) != len(shape):
            raise ProgramError(f"attnfuse: {name} needs {len(index)} dimensions, not {len(shape)}")
        if empty and any(entry.axes & empty for entry in index):
            continue
        for dim, (entry, size) in enumerate(zip(index, shape)):
            if entry.op == Op.CHECKED and size == 0:
                raise index_error(entry, ints)
            if known[entry][0] < 0 or known[entry][1] >= size:
                place = f"dimension {dim} of {name}, of size {size}"
                raise ProgramError(f"attnfuse: index {show(entry)} may leave {place}")
