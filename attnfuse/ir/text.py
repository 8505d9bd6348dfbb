"""Programs as canonical text, which is how they travel in the ops, dumps and compile caches.

    version(2); q = tensor(f32); i = axis(n0); x0 = j <= i; Site(score=where(x0, ...), ...)

The syntax is a subset of Python's. It is parsed, never run. It is written on one line, because
Inductor's C++ wrapper puts it between quotes as it is.

Exported models store this text. A new op, or an optional field, leaves the version alone: an older
reader refuses what it does not know. Raise it when some text would change its meaning.
"""

import ast
import dataclasses
import keyword
import math
import re
from collections import Counter
from functools import lru_cache
from typing import Any

import numpy
import torch

from attnfuse import stored
from attnfuse.errors import ProgramError
from attnfuse.ir import build, expr, limits
from attnfuse.ir.expr import DTYPE_NAMES, DTYPES, Expr, Operand
from attnfuse.ir.primitives import PRIMITIVES, Op
from attnfuse.ir.program import Layout, Program, Site, Store, Summary, Update
from attnfuse.ir.reductions import REDUCTIONS, Reduction
from attnfuse.ir.traversal import walk

VERSION = 2
_HEADER = re.compile(r"version\((\d{1,9})\); ", re.ASCII)
# Python's parser skips comments, and a quote in one would end the string in Inductor's C++.
_FOREIGN = re.compile(r"[^\w \n;=()\[\],.+\-*/%<&|~]", re.ASCII)

# op: (symbol, precedence, syntax node)
_INFIX: dict[Op, tuple[str, int, type]] = {
    Op.LT: ("<", 1, ast.Lt),
    Op.LE: ("<=", 1, ast.LtE),
    Op.EQ: ("==", 1, ast.Eq),
    Op.OR: ("|", 2, ast.BitOr),
    Op.AND: ("&", 3, ast.BitAnd),
    Op.ADD: ("+", 4, ast.Add),
    Op.SUB: ("-", 4, ast.Sub),
    Op.MUL: ("*", 5, ast.Mult),
    Op.DIV: ("/", 5, ast.Div),
    Op.FLOORDIV: ("//", 5, ast.FloorDiv),
    Op.MOD: ("%", 5, ast.Mod),
}
_PREFIX = {Op.NEG: "-", Op.NOT: "~"}
_BY_SYNTAX = {node: op for op, (_, _, node) in _INFIX.items()} | {
    ast.USub: Op.NEG,
    ast.Invert: Op.NOT,
}
_RECORDS = {record.__name__: record for record in (Site, Summary, Update, Store, Layout)}
_WORDS: dict[str, Any] = {"inf": expr.const(math.inf), "nan": expr.const(math.nan), **DTYPES}
_PARAM, _TEMPORARY = re.compile(r"n\d{1,3}"), re.compile(r"x\d+")
_DEEPEST = 12  # deeper expressions are cut into temporaries


def show(x: Expr, names: dict[Expr, str] | None = None, above: int = 0) -> str:
    """One expression on one line, with `names` standing for the nodes that have one."""
    if names and x in names:
        return names[x]
    if x.op == Op.CONST:
        return str(numpy.float32(x.value) if x.kind == "float" else x.value)
    if x.op == Op.PARAM:
        return f"n{x.value}"
    if x.op in (Op.AXIS, Op.GIVEN):
        return x.value
    if x.op in _PREFIX:
        return _PREFIX[x.op] + show(x.args[0], names, 6)
    if x.op in _INFIX:
        symbol, level, _ = _INFIX[x.op]
        left = show(x.args[0], names, level + (level == 1))
        text = f"{left} {symbol} {show(x.args[1], names, level + 1)}"
        return f"({text})" if level < above else text
    args = ", ".join(show(arg, names) for arg in x.args)
    return f"{x.value.name}[{args or '()'}]" if x.op == Op.LOAD else f"{x.op}({args})"


def dumps(program: Program) -> str:
    program.validate()
    lines = [f"{o.name} = tensor({DTYPE_NAMES[o.dtype]})" for o in program.operands]
    nodes = list(walk(*program.expressions))
    lines += [f"{node.value} = axis({show(node.size)})" for node in nodes if node.op == Op.AXIS]
    uses = Counter([*program.expressions, *(arg for node in nodes for arg in node.args)])
    names: dict[Expr, str] = {}
    depth: dict[Expr, int] = {}
    for node in nodes:
        atom = not node.args or node.op == Op.AXIS
        depth[node] = 0 if atom else 1 + max(depth[arg] for arg in node.args)
        if (uses[node] > 1 and depth[node] > 1) or depth[node] > _DEEPEST:
            lines.append(f"x{len(names)} = {show(node, names)}")
            names[node], depth[node] = f"x{len(names)}", 0
    return "; ".join([f"version({VERSION})", *lines, _show_part(program, names)])


def _show_part(part: Any, names: dict[Expr, str]) -> str:
    if isinstance(part, Expr):
        return show(part, names)
    if isinstance(part, tuple):
        return f"[{', '.join(_show_part(item, names) for item in part)}]"
    if isinstance(part, torch.dtype):
        return DTYPE_NAMES[part]
    if isinstance(part, bool | Reduction):
        return str(part)
    fields = [
        f"{field.name}={_show_part(getattr(part, field.name), names)}"
        for field in dataclasses.fields(part)
        if field.name != "operands" and getattr(part, field.name) != field.default
    ]
    return f"{type(part).__name__}({', '.join(fields)})"


@lru_cache(maxsize=1024)
def loads(text: str) -> Program:
    """The program that a text describes. Anything else raises a ProgramError."""
    limits.check("program characters", len(text))
    text = _in_this_version(text)
    if foreign := _FOREIGN.search(text):
        raise ProgramError(f"attnfuse: malformed program: it holds the character {foreign[0]!r}")
    try:
        program = _Parser().program(ast.parse(text).body)
        program.validate()
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ProgramError(f"attnfuse: malformed program: {error}") from None
    return program


def _in_this_version(text: str) -> str:
    """Without its header. That is read first, since a later version may change the syntax."""
    header = _HEADER.match(text)
    if header is None:
        raise ProgramError("attnfuse: malformed program: it does not start with its version")
    if not 1 <= int(header[1]) <= VERSION:
        raise ProgramError(
            f"attnfuse: this program is in version {header[1]} of the format, and this release "
            f"reads up to version {VERSION}: upgrade attnfuse, or export the model again"
        )
    return stored.upgraded_program(text[header.end() :], int(header[1]))


class _Parser:
    def __init__(self) -> None:
        self.scope: dict[str, Any] = dict(_WORDS)
        self.operands: list[Operand] = []

    def program(self, statements: list[ast.stmt]) -> Program:
        match statements:
            case [
                *definitions,
                ast.Expr(ast.Call(ast.Name("Site" | "Summary" | "Update")) as call),
            ]:
                for definition in definitions:
                    self.define(definition)
                return self.record(call)
        raise ProgramError("the last line must be a Site, a Summary or an Update")

    def define(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Name(name)], value):
                if name in self.scope or _PARAM.fullmatch(name) or keyword.iskeyword(name):
                    raise ProgramError(f"the name {name} is taken")
            case _:
                raise ProgramError(f"line {statement.lineno} is not a definition")
        match value:
            case _ if _TEMPORARY.fullmatch(name):
                self.scope[name] = self.expression(value)
            case ast.Call(ast.Name("tensor"), [ast.Name(dtype)], []) if dtype in DTYPES:
                self.scope[name] = Operand(name, DTYPES[dtype])
                self.operands.append(self.scope[name])
            case ast.Call(ast.Name("axis"), [size], []):
                self.scope[name] = build.axis(name, self.expression(size))
            case _:
                raise ProgramError(f"{name} is neither a tensor nor an axis")

    def record(self, call: ast.expr, expected: str | None = None) -> Any:
        match call:
            case ast.Call(ast.Name(name), [], keywords) if expected in (None, name):
                record = _RECORDS[name]
            case _:
                raise ProgramError(f"expected a {expected or 'program'} with named fields")
        declared = {f.name: str(f.type) for f in dataclasses.fields(record) if f.name != "operands"}
        fields: dict[str, Any] = {"operands": tuple(self.operands)} if expected is None else {}
        for item in keywords:
            if item.arg not in declared or item.arg in fields:
                raise ProgramError(f"{name} has an unknown or repeated field {item.arg}")
            fields[item.arg] = self.field(item.value, declared[item.arg].removesuffix(" | None"))
        try:
            return record(**fields)
        except TypeError as error:
            raise ProgramError(str(error)) from None

    def field(self, node: ast.expr, declared: str) -> Any:
        match declared, node:
            case "Expr", _:
                return self.expression(node)
            case "Layout" | "Store", _:
                return self.record(node, declared)
            case "bool", ast.Constant(bool(flag)):
                return flag
            case "Reduction", ast.Name(name) if name in REDUCTIONS:
                return REDUCTIONS[name]
            case "torch.dtype", ast.Name(name) if name in DTYPES:
                return DTYPES[name]
            case _, ast.List(items) if declared.startswith("tuple["):
                return tuple(self.field(item, declared[6:-6]) for item in items)
        raise ProgramError(f"line {node.lineno}: expected {declared}")

    def expression(self, node: ast.expr) -> Expr:
        read = self.expression
        match node:
            case ast.Constant(bool() | int() | float() as number):
                return expr.const(number)
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))) if number > 1:
                return expr.const(-number)  # the lowest int64 has no positive counterpart
            case ast.Name(name) if _PARAM.fullmatch(name):
                return build.param(int(name[1:]))
            case ast.Name(name) if isinstance(self.scope.get(name), Expr):
                return self.scope[name]
            case ast.UnaryOp(op, operand) if type(op) in _BY_SYNTAX:
                return expr.apply(_BY_SYNTAX[type(op)], read(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                if type(op) in _BY_SYNTAX:
                    return expr.apply(_BY_SYNTAX[type(op)], read(left), read(right))
            case ast.Subscript(ast.Name(name), index) if isinstance(self.scope.get(name), Operand):
                indices = index.elts if isinstance(index, ast.Tuple) else [index]
                return build.load(self.scope[name], *map(read, indices))
            case ast.Call(ast.Name("dot"), [feature, query, key], []):
                return build.dot(read(feature), read(query), read(key))
            case ast.Call(ast.Name(name), args, []) if name in PRIMITIVES:
                return expr.apply(PRIMITIVES[name], *map(read, args))
        raise ProgramError(f"line {node.lineno}: cannot read {ast.unparse(node)[:60]!r}")
