"""A site's reductions as static C++ functions on vectors."""

import math
from collections.abc import Mapping, Sequence

from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import Op
from attnfuse.ir.reducer import Reducer
from attnfuse.ir.reductions import HIGHER, KEY, LABEL, NOISE, OF_RESULT, SCORE, TOP, WEIGHED
from attnfuse.ir.traversal import walk
from attnfuse.kernels.cpu.printer import VECTORS, Struct, spelled

_IN_STEP = 4  # vectors of scores that take each step together, which hides the steps' latency


def add_forward(struct: Struct, reducer: Reducer) -> None:
    totals = _numbered(reducer.running, "totals[{}]")
    of_a_key = {SCORE: "score[n]", KEY: "key[n]"}
    struct.constant("int", "TOTALS", len(totals))
    struct.constant("int", "STATS", len(reducer.stats))
    struct.constant("bool", "HAS_TOP", reducer.has_top)
    struct.constant("float", "SLACK", _number(reducer.slack))
    struct.constant("float", "ABSENT", _number(reducer.leader.absent))
    struct.constant("float", "START", [_number(total.start) for total in reducer.totals])
    for n, total in enumerate(reducer.totals):
        merged = spelled(total.merge, ["a", "b"])
        struct.static(f"vf merged(Nth<{n}>, vf a, vf b)", [f"return {merged};"])
    struct.static(
        f"void terms(const vf* score, const vf* key, vf label, vf top, vf (*result)[{_IN_STEP}])",
        _in_step([t.term for t in reducer.totals], of_a_key | {LABEL: "label", TOP: "top"}),
    )
    moved = [*(total.moved for total in reducer.totals), reducer.factor]
    struct.static(
        "void move(const vf* totals, vf top, vf higher, vf* result)",
        _body(moved, totals | {TOP: "top", HIGHER: "higher"}),
    )
    struct.static(
        "void finish(const vf* totals, vf top, vf* result)",
        _body([*reducer.stats.values(), reducer.leader.divisor], totals | {TOP: "top"}),
    )


def add_backward(struct: Struct, reducer: Reducer) -> None:
    slopes, seeds = reducer.slopes, [*reducer.stored, *reducer.d_stored, OF_RESULT, NOISE]
    struct.constant("int", "SEEDS", len(seeds))
    struct.constant("int", "ROW_VALUES", len(slopes.row_values))
    struct.static(
        "void row_values(const float* seeds, vf* result)",
        _body(slopes.row_values, _numbered(seeds, "splat(seeds[{}])")),
    )
    row = _numbered(slopes.row_names, "splat(row[{}])")
    struct.static(
        "void row_kinds(const float* row, vi* result)",
        _body([slopes.is_ordinary, slopes.adds_nothing], row),
    )
    for careful, formulas in enumerate((slopes.ordinary, slopes.careful)):
        struct.static(
            f"void slopes(Nth<{careful}>, const float* row, vf score, vf key, vf weighed, "
            "vf* result)",
            _body(formulas, row | {SCORE: "score", KEY: "key", WEIGHED: "weighed"}),
        )


def _numbered(nodes: Sequence[Expr], pattern: str) -> dict[Expr, str]:
    return {node: pattern.format(n) for n, node in enumerate(nodes)}


def _number(x: float) -> str:
    return f"{'-' * (x < 0)}INF" if math.isinf(x) else f"{x.hex()}f"


def _steps(formulas: Sequence[Expr], names: dict[Expr, str], suffix: str = "") -> list[Expr]:
    """The nodes to compute. Every node gets its entry in `names`."""
    steps: list[Expr] = []
    for node in walk(*formulas):
        if node.is_const():
            number = str(node.value).lower() if node.kind == "bool" else _number(node.value)
            names[node] = f"splat({number})"
        elif node not in names:
            names[node] = f"x{len(steps)}{suffix}"
            steps.append(node)
    return steps


def _body(formulas: Sequence[Expr], given: Mapping[Expr, str]) -> list[str]:
    names, lines = dict(given), []
    for node in _steps(formulas, names):
        args = [names[arg] for arg in node.args]
        value = f"exp_weight({args[0]})" if node.op == Op.EXP else spelled(node.op, args)
        lines.append(f"const {VECTORS[node.kind]} {names[node]} = {value};")
    return lines + [f"result[{n}] = {names[x]};" for n, x in enumerate(formulas)]


def _in_step(formulas: Sequence[Expr], given: Mapping[Expr, str]) -> list[str]:
    names, lines, each = dict(given), [], f"UNROLL for (int n = 0; n < {_IN_STEP}; n++)"
    for node in _steps(formulas, names, "[n]"):
        args, array = [names[arg] for arg in node.args], names[node].removesuffix("[n]")
        value = args[0] if node.op == Op.EXP else spelled(node.op, args)
        lines += [f"{VECTORS[node.kind]} {array}[{_IN_STEP}];", f"{each} {names[node]} = {value};"]
        lines += [f"exp_weights({array});"] * (node.op == Op.EXP)
    return lines + [f"{each} result[{n}][n] = {names[x]};" for n, x in enumerate(formulas)]
