"""The backward kernel: its struct of cotangents, and the memory that its parts add to."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache

import torch
from torch import Tensor

from attnfuse.ir.build import axis, load
from attnfuse.ir.expr import ZERO, Expr, Operand
from attnfuse.ir.integers import split_linear
from attnfuse.ir.program import Site
from attnfuse.ir.transforms.derivative import Term, derivative
from attnfuse.kernels.cpu import reductions
from attnfuse.kernels.cpu.arguments import Arguments
from attnfuse.kernels.cpu.isa import InstructionSet
from attnfuse.kernels.cpu.kernel import specialize
from attnfuse.kernels.cpu.partition import Partition, partition
from attnfuse.kernels.cpu.printer import Body, Struct
from attnfuse.kernels.cpu.runtime import addresses, thread_count
from attnfuse.kernels.cpu.sites import DOTS, STATS, SiteStruct, result_shapes
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import GradientKernel, Tensors, with_row_sums

# The fields of a Partition, as backward.h reads them. The batch axes' weights follow.
SCHEDULE = Operand("<schedule>", torch.int64)
_SCHEDULE_FIELDS = ("parts", "splits_rows", "table_step")


class Gradients:
    """Where a site's cotangents go."""

    def __init__(self, site: Site, wanted: tuple[Operand, ...]) -> None:
        self.site, self.terms = site, derivative(site, frozenset(wanted))
        sides = zip((*site.products, *site.products), (*self.terms.queries, *self.terms.keys))
        along = [(term, product.args[0]) for product, terms in sides for term in terms]
        along += [(term, site.feature) for term in self.terms.value]
        # A slope, a scale or a table's entry sums too many terms in turn for a float32.
        long_sums = {term.load.value for term, feature in along if feature not in term.load.axes}
        long_sums |= {t.load.value for t in self.terms.score if not _steps_along(t.load, site.key)}
        long_sums |= {term.load.value for term in self.terms.sink}
        every = [*(term for term, _ in along), *self.terms.score, *self.terms.sink]
        self.loads = {o: [term.load for term in every if term.load.value == o] for o in wanted}
        self.targets = {
            o: Operand(f"<gradient {n}>", torch.float64 if o in long_sums else torch.float32)
            for n, o in enumerate(wanted)
        }

    def structs(self, arguments: Arguments, isa: InstructionSet) -> list[Struct]:
        site, terms = self.site, self.terms
        assert site.stats is not None
        struct = SiteStruct(site, arguments, isa)
        for position, name in enumerate(_SCHEDULE_FIELDS):
            struct.returns(name, load(SCHEDULE, position))
        weighted = (a * load(SCHEDULE, n) for n, a in enumerate(site.batch, len(_SCHEDULE_FIELDS)))
        struct.returns("unit", sum(weighted, ZERO), struct.entry)
        reductions.add_backward(struct, site.reducer)
        body = struct.function("void read_seeds", struct.row, after="float* seeds")
        rows = (load(STATS, n, *site.stats.index) for n in range(_seed_count(site)))
        for n, seed in enumerate(body.take(*rows)):
            body.add(f"seeds[{n}] = {body.value(seed)};")

        for name, d_dots in (("d_dots", terms.d_dots), ("unmasked_d_dots", terms.unmasked_d_dots)):
            given = f"{DOTS}, vf d_score, vf* result"
            body = struct.function(f"void {name}", struct.row, site.key, after=given)
            for n, d_dot in enumerate(body.take(*d_dots)):
                body.add(f"result[{n}] = {body.vector(d_dot)};")
        given = f"{DOTS}, vf d_score, vf d_weight"
        self._add(
            struct.function("void add_to_score", struct.row, site.key, "", given), terms.score
        )
        once = axis("<once>", 1)
        self._add(
            struct.function("void add_to_sink", struct.row, once, "", "vf d_sink"), terms.sink
        )

        queries, keys = (*terms.queries, ()), (*terms.keys, terms.value)
        struct.constant("bool", "WANTS_QUERY", list(map(bool, queries)))
        struct.constant("bool", "WANTS_KEY", list(map(bool, keys)))
        for n, (feature, _, _) in enumerate(struct.pairs):
            tag, name = f"Nth<{n}>", "vf d_key" if n < len(site.products) else "vf d_value"
            body = struct.function("void add_to_query", struct.row, feature, tag, "vf d_query")
            self._add(body, queries[n])
            self._add(struct.function("void add_to_key", struct.key, feature, tag, name), keys[n])
        return [struct]

    def _add(self, body: Body, terms: Sequence[Term]) -> None:
        places = body.take(*(load(self.targets[t.load.value], *t.load.args) for t in terms))
        for place, amount in zip(places, body.take(*(term.amount for term in terms))):
            (offset,) = place.args
            if body.lanes.is_uniform(offset):
                call = f"add_sum({body.pointer(place)} + {body.value(offset)}"
            else:
                call = f"add({body.place(place)}"
            body.add(f"{call}, {body.vector(amount)}, n);")


def gradients(site: Site, geometry: Geometry, wanted: tuple[Operand, ...]) -> GradientKernel:
    site = replace(site, unrounded=False)  # the kernel reads only the result's gradient
    plan = _gradients(site, wanted)
    shapes = dict(zip(site.operands, geometry.shapes))
    extras = result_shapes(site, geometry)
    extras[STATS] = [_seed_count(site), *extras[STATS][1:]]
    extras[SCHEDULE] = [len(_SCHEDULE_FIELDS) + len(site.batch)]
    extras |= {plan.targets[operand]: shapes[operand] for operand in wanted}
    call = specialize("backward", site, geometry, extras, plan.structs, wanted).caller()

    @cache
    def schedule(threads: int) -> tuple[Partition, Tensor]:
        cut = partition(site, geometry, plan.loads, threads)
        step = len(site.operands) + len(extras) if cut.copied else 0
        fields = [cut.parts, int(cut.splits_rows), step, *cut.weights]
        return cut, torch.tensor(fields, dtype=torch.int64, device="cpu")

    def run(
        tensors: Tensors, summary: Tensor | None, d_out: Tensor, rows: Tensor, results: Tensors
    ) -> None:
        threads = thread_count()
        cut, fields = schedule(threads)
        sums = [
            _sums(result, plan.targets[operand].dtype, cut.parts if operand in cut.copied else 1)
            for operand, result in zip(wanted, results)
        ]
        shared = addresses((*tensors, summary, d_out, rows, fields))
        tables = []
        for part in range(cut.parts if cut.copied else 1):
            tables += shared + addresses([copies[part % len(copies)] for copies in sums])
        call(threads, tables)
        for result, (first, *others) in zip(results, sums):
            for other in others:
                first += other
            if first is not result:
                result += first

    return with_row_sums(site, wanted, run)


_gradients = lru_cache(maxsize=256)(Gradients)


def _seed_count(site: Site) -> int:
    """The stats, the gradients of all but the top, and the two sums over features."""
    return 2 * len(site.reducer.stats) + 1


def _sums(result: Tensor, dtype: torch.dtype, copies: int) -> list[Tensor]:
    own = [result] if dtype == result.dtype else []
    return own + [torch.zeros_like(result, dtype=dtype) for _ in range(copies - len(own))]


def _steps_along(place: Expr, key: Expr) -> bool:
    return key in place.axes and all(split_linear(x, key) is not None for x in place.args)
