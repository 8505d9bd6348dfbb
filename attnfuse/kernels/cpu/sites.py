"""The struct of a site's expressions that the forward and backward templates share."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import torch

from attnfuse.ir.build import convert, exact_in, load
from attnfuse.ir.expr import ONE, ZERO, Expr, Operand, const
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import SUMMARY_ROWS, Site, Summary
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.ir.traversal import find, walk
from attnfuse.kernels.cpu import reductions
from attnfuse.kernels.cpu.addresses import ENTRY, FEATURE, LANE, ROW, integer, literal, local
from attnfuse.kernels.cpu.arguments import Arguments
from attnfuse.kernels.cpu.isa import InstructionSet
from attnfuse.kernels.cpu.lanes import UNIT, Lanes
from attnfuse.kernels.cpu.printer import Body, Struct, element_type, product
from attnfuse.kernels.geometry import Geometry

# The tensors of a call that are not the program's own. No program can have these names.
SUMMARY = Operand("<summary>", torch.uint8)
STATS = Operand("<stats>", torch.float32)

DOTS = "const vf* dots"
_LONGEST_RUN = 16
_ANY_RUN = 2**62
_STORED = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


def result_of(site: Site) -> Operand:
    """The result, or in a backward kernel its gradient."""
    return Operand("<result>", site.result_dtype)


def result_shapes(site: Site, geometry: Geometry) -> dict[Operand, Sequence[int]]:
    stats = [] if site.stats is None else site.stats_shape(geometry.ints)
    return {SUMMARY: (), result_of(site): site.out.sizes(geometry.ints), STATS: stats}


class SiteStruct(Struct):
    def __init__(self, site: Site, arguments: Arguments, isa: InstructionSet) -> None:
        self.site = site
        self.result = load(result_of(site), *site.out.index)
        # (feature, query, key) of each product, and then of the values: see block.h.
        self.pairs = [*(dot.args for dot in site.products), (site.feature, self.result, site.value)]
        depths = dict.fromkeys(site.batch, ENTRY) | dict.fromkeys(site.rows, ROW)
        depths |= {site.key: LANE} | {feature: FEATURE for feature, _, _ in self.pairs}
        dots = {dot: local(f"dots[{n}]") for n, dot in enumerate(site.products)}
        super().__init__("Program", arguments, isa.lanes, depths, dots)
        self.entry = self.stage("Entry", "entry", site.batch, None)
        self.row = self.stage("Row", "row", site.rows, self.entry)
        self.key = self.stage("Key", "place", [site.key], self.entry)
        self._sizes()
        self._products(isa)
        self._scores()

    def text(self) -> str:
        self._runs()
        self._head_steps()
        return super().text()

    def _runs(self) -> None:
        """Keys in one page are evenly spaced, so two keys' addresses give the rest of a run. Call
        it last, since it steps every field of the struct Key."""
        lanes = Lanes(self.site.key, _LONGEST_RUN, self.arguments)
        fields = self.key.fields
        self.constant("int", "RUN", min((lanes[x].run for x in fields.values()), default=1))
        steps = [
            f"a.{name} + (b.{name} - a.{name}) * i" if x.kind == "int" else f"a.{name}"
            for name, x in fields.items()
        ]
        body = self.function("Key along", after="const Key& a, const Key& b, i64 i")
        body.add(f"return {{{', '.join(steps)}}};")

    def _head_steps(self) -> None:
        """If the next head's keys lie a fixed step further on, a bundle of heads shares one look-up
        of their pages. Call it last, like `_runs`."""
        lanes = Lanes(self.site.batch[-1] if self.site.batch else None, _ANY_RUN, self.arguments)
        fields = self.key.fields
        linear = all(
            lanes.is_scalar(x) and self.site.key not in lanes[x].slope.axes for x in fields.values()
        )
        self.constant("bool", "STEPS_BY_HEAD", linear)
        if linear:
            body = self.function("Key head_step", self.entry)
            steps = [
                body.value(lanes[x].slope) if x.kind == "int" else "{}" for x in fields.values()
            ]
            body.add(f"return {{{', '.join(steps)}}};")
            sums = [f"a.{n} + b.{n}" if x.kind == "int" else f"a.{n}" for n, x in fields.items()]
            body = self.function("Key moved", after="const Key& a, const Key& b")
            body.add(f"return {{{', '.join(sums)}}};")

    def _sizes(self) -> None:
        site = self.site
        self.returns("entries", product(axis.size for axis in site.batch))
        self.returns("heads", product(axis.size for axis in site.batch[-1:]))
        self.returns("rows", product(axis.size for axis in site.rows))
        self.returns("keys", site.key.size)
        self.returns("key_count", _counted(site.key, site.key_count), self.entry)
        counts = [site.query_count, *[None] * len(site.rows)]
        self.returns("row_count", product(map(_counted, site.rows, counts)), self.entry)
        self.constant(
            "bool", "RAGGED", any(x is not None for x in (site.query_count, site.key_count))
        )

    def _products(self, isa: InstructionSet) -> None:
        heads = [self.arguments.assume_of(feature.size, int) for feature, _, _ in self.pairs]
        exact = [all(exact_in(x, torch.bfloat16) for x in pair[1:]) for pair in self.pairs[:-1]]
        exact.append(
            self.site.dtype == torch.bfloat16 and exact_in(self.site.value, torch.bfloat16)
        )
        self.constant("bool", "INVARIANT", self.site.invariant)
        self.constant("bool", "ALWAYS_STAGED", self.site.invariant or self.site.same_bits)
        self.constant("int", "PRODUCTS", len(self.site.products))
        self.constant("int", "HEAD", heads)
        self.constant("bool", "PAIRED", [isa.multiplies_bf16 and both for both in exact])
        sizes, stored, runs = [], [], []
        for n, (feature, query, key) in enumerate(self.pairs):
            self.returns("query", query, self.row, feature, before=f"Nth<{n}>")
            self.returns("key", key, self.key, feature, before=f"Nth<{n}>")
            sizes.append(int(self._address(n, feature, key) * heads[n]))
            whole = heads[n] > 0 and heads[n] % (2 * self.width) == 0
            stored.append(self._stored(n, feature, key) if whole else 0)
            runs.append(self._element_at(n, feature, key) if heads[n] and not sizes[-1] else 0)
        self.constant("int", "BYTES", sizes)
        self.constant("int", "STORED_BYTES", stored)
        # Sharing rounds a score otherwise than backward would, and than a sequence alone does.
        may_share = all(stored) and self.site.stats is None and not self.site.invariant
        self.constant("bool", "SHARES_PAGES", may_share and _is_paged(self.site))
        self.constant("int", "FEATURE_RUN", runs)

    def _element_at(self, n: int, feature: Expr, key: Expr) -> int:
        """For a stored key whose features are not all adjacent. Returns how many are, or zero."""
        key = self.lower(key)
        if key.op != Op.FETCH or key.value.dtype not in _STORED or not _separates(key, feature):
            return 0
        head = f"const {element_type(key.value)}* element_at"
        body = self.function(head, self.key, feature, before=f"Nth<{n}>")
        body.add(f"return {body.pointer(key)} + {body.offset_by_lane(key)}(0);")
        pattern = body.lanes[key.args[0]]
        return pattern.run if pattern.slope is UNIT else 1

    def _stored(self, n: int, feature: Expr, key: Expr) -> int:
        """Returns the bytes to a feature, if they lie side by side and are used as they are."""
        key = self.lower(key)
        parts = _parts(key, feature)
        if not all(x.op == Op.FETCH and _is_plain(x, feature) for x in parts):
            return 0
        dtype, *others = {x.value.dtype for x in parts}
        if others or dtype not in _STORED:
            return 0
        head = f"const {element_type(parts[0].value)}* stored"
        body = self.function(head, self.key, before=f"Nth<{n}>")

        def pointer(x: Expr) -> str:
            return f"{body.pointer(x)} + {body.value(x.args[0].args[0])}"

        body.add(f"return {_chosen(body, key, feature, pointer)};")
        return dtype.itemsize

    def _address(self, n: int, feature: Expr, key: Expr) -> float:
        """Where to prefetch a key from. Returns the bytes to a feature, or zero if unknown."""
        lanes = Lanes(feature, self.width, self.arguments)
        body = self.function("const void* address", self.key, before=f"Nth<{n}>")
        sizes: list[float] = []

        def pointer(part: Expr) -> str:
            for x in walk(part, stop=lambda x: x.op in (Op.FETCH, Op.UNPACK)):
                if x.op == Op.UNPACK:
                    sizes.append(0.5)
                    first = x.args[0]
                    return f"(const void*)({body.pointer(first)} + {body.value(first.args[0])})"
                if x.op == Op.FETCH and self.site.key in x.axes and lanes.is_consecutive(x.args[0]):
                    sizes.append(x.value.dtype.itemsize)
                    start = body.value(_at_zero(x.args[0], feature))
                    return f"(const void*)({body.pointer(x)} + {start})"
            return "nullptr"

        body.add(f"return {_chosen(body, self.lower(key), feature, pointer)};")
        return min(sizes, default=0)

    def _scores(self) -> None:
        site, seen = self.site, visibility(self.site)
        self.returns("first", seen.first, self.row)
        self.returns("stop", seen.stop, self.row)
        self.returns("ceiling", const(seen.ceiling))
        self._score("score", site.score)
        self._score("unmasked_score", seen.unmasked_score)
        self.returns("weight", site.weight, self.row, site.key)
        self.returns("sink", const(-math.inf) if site.sink is None else site.sink, self.row)
        self.constant("bool", "WEIGHTED", site.weight is not ONE)
        self.constant("bool", "WEIGHT_READS_KEY", site.key in site.weight.axes)
        beside_dots = walk(seen.unmasked_score, stop=lambda x: x.op == Op.DOT)
        self.constant("bool", "SCORE_READS_KEY", site.key in beside_dots or site.reducer.reads_keys)
        self.constant("bool", "HAS_SINK", site.sink is not None)
        self.constant("bool", "SUMMARIZED", seen.summary is not None)
        if seen.summary is not None:
            position = self.arguments.positions[SUMMARY]
            self.function("const u8* summary").add(f"return tensor<u8>({position});")
            self.returns("summary_line", _summary_line(seen.summary), self.row)

    def _score(self, name: str, score: Expr) -> None:
        body = self.function(f"vf {name}", self.row, self.site.key, after=DOTS)
        (score,) = body.take(score)
        result = body.vector(score)
        # A dense bias is read in short pieces of many rows, which no hardware prefetcher follows.
        for node in walk(score, stop=lambda x: x.op == Op.FETCH):
            if (
                node.op == Op.FETCH
                and not node.axes.isdisjoint(self.site.rows)
                and body.lanes.is_consecutive(node.args[0])
            ):
                body.add(f"prefetch_line({body.place(node)} + TILE, false);")
        body.add(f"return {result};")


def forward_struct(site: Site, arguments: Arguments, isa: InstructionSet) -> Struct:
    struct = SiteStruct(site, arguments, isa)
    reductions.add_forward(struct, site.reducer)
    struct.constant("bool", "HAS_STATS", site.stats is not None)
    struct.constant("bool", "EMPTY_IS_ZERO", site.empty_is_zero)
    struct.returns("label", convert(site.label, "float"), struct.row)
    struct.returns("keeps_nan", site.keeps_nan, struct.row, site.key)

    body = struct.function("void write_result", struct.row, site.feature, after="vf x")
    place = body.place(*body.take(struct.result))
    body.add(f"write({place}, narrow<{element_type(result_of(site))}>(x), n);")
    if site.stats is not None:
        body = struct.function("void write_stats", struct.row, after="const vf* stats")
        for n in range(len(site.reducer.stats)):
            (fetch,) = body.take(load(STATS, n, *site.stats.index))
            body.add(f"{body.pointer(fetch)}[{body.value(fetch.args[0])}] = stats[{n}][0];")
    return struct


def _is_paged(site: Site) -> bool:
    """Whether each batch entry looks up where its keys lie."""
    lookups = [x for x in find(Op.LOAD, site.products[0].args[2]) if x.kind == "int"]
    return any(site.key in x.axes and not x.axes.isdisjoint(site.batch) for x in lookups)


def _is_choice(x: Expr, feature: Expr) -> bool:
    """Between whole keys, as in a `cat` of the past and the new tokens."""
    return x.op == Op.WHERE and feature not in x.args[0].axes


def _parts(x: Expr, feature: Expr) -> list[Expr]:
    if _is_choice(x, feature):
        return [part for side in x.args[1:] for part in _parts(side, feature)]
    return [x]


def _chosen(body: Body, x: Expr, feature: Expr, text: Callable[[Expr], str]) -> str:
    if not _is_choice(x, feature):
        return text(x)
    first, second = (_chosen(body, side, feature, text) for side in x.args[1:])
    return f"({body.value(x.args[0])} ? {first} : {second})"


def _is_plain(fetch: Expr, feature: Expr) -> bool:
    (offset,) = fetch.args
    return offset.op == Op.ADD and offset.args[1] is feature and feature not in offset.args[0].axes


def _separates(fetch: Expr, feature: Expr) -> bool:
    """Whether each feature lies equally far from the first in every key."""
    (offset,) = fetch.args
    while offset.op == Op.ADD and offset.args[1].axes == {feature}:
        offset, term = offset.args
        if Op.FETCH in term.ops:
            return False
    return feature not in offset.axes


def _at_zero(x: Expr, feature: Expr) -> Expr:
    """`substitute` would fold constants, and knows no lowered nodes."""
    if feature not in x.axes:
        return x
    if x is feature:
        return ZERO
    if x.op == Op.ADD and x.args[1] is feature:
        return _at_zero(x.args[0], feature)
    return Expr(x.op, x.kind, tuple(_at_zero(arg, feature) for arg in x.args), x.value)


def _counted(axis: Expr, count: Expr | None) -> Expr:
    if count is None:
        return axis.size
    return integer(Op.MAX, integer(Op.MIN, count, axis.size), literal(0))


def _summary_line(summary: Summary) -> Expr:
    """The row's place among the summary's batch entries and row blocks."""

    def flat(axes: tuple[Expr, ...]) -> Expr:
        return reduce(lambda x, a: integer(Op.ADD, integer(Op.MUL, x, a.size), a), axes, literal(0))

    rows = product(axis.size for axis in summary.rows)
    padded = integer(Op.ADD, rows, literal(SUMMARY_ROWS - 1))
    block = integer(
        Op.FLOORDIV, flat(summary.rows), integer(Op.FLOORDIV, padded, literal(SUMMARY_ROWS))
    )
    blocks = integer(Op.MIN, rows, literal(SUMMARY_ROWS))
    return integer(Op.ADD, integer(Op.MUL, flat(summary.batch), blocks), block)
