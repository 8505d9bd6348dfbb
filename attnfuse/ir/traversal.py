"""Walking and rewriting expressions."""

from collections.abc import Callable, Iterator, Mapping

from attnfuse.ir.expr import Expr, apply
from attnfuse.ir.primitives import Op


def walk(*roots: Expr, stop: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each node once, arguments first. The arguments of a node that `stop` picks are left out."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if stop is None or not stop(node):
                stack.extend((arg, False) for arg in reversed(node.args))


def find(op: Op, *roots: Expr) -> list[Expr]:
    """The distinct nodes with this op, inner ones first."""
    return [node for node in walk(*roots, stop=lambda n: op not in n.ops) if node.op == op]


def rewrite(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Rebuild bottom-up, offering every node to a rule, which declines by returning None."""

    done: dict[Expr, Expr] = {}
    for node in walk(root):
        fresh = rebuild(node, tuple(done[arg] for arg in node.args))
        replacement = rule(fresh)
        done[node] = fresh if replacement is None else replacement
    return done[root]


def substitute(root: Expr, mapping: Mapping[Expr, Expr]) -> Expr:
    """Replace nodes, all at once."""

    done = dict(mapping)
    for node in walk(root, stop=mapping.__contains__):
        if node not in done:
            done[node] = rebuild(node, tuple(done[arg] for arg in node.args))
    return done[root]


def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """The same operation on other arguments."""
    if args == node.args:
        return node
    if node.op.signature:
        return apply(node.op, *args)
    return Expr(node.op, node.kind, args, node.value)
