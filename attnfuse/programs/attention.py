"""Attention over a batch of sequences: dense or packed, wherever the keys lie."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from attnfuse.ir.build import all_of, axis, checked, dot, load, param
from attnfuse.ir.expr import ONE, Expr, Like, Operand, apply, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Layout, Site

# The first ints of every call: the sequences, and the most queries and keys in one.
SEQUENCE, QUERY, KEY = (axis(name, param(n)) for n, name in enumerate("bij"))
TOKENS = param(3)  # of all the sequences, if they are packed

# (0 for keys or 1 for values, the feature) -> that element of key `KEY`, head `kv_head`
Address = Callable[[int, Expr], Expr]


class Heads(NamedTuple):
    query: int
    kv: int
    key_size: int
    value_size: int


class Batch:
    """Queries are [sequences, heads, queries, d], and the result [sequences, queries, heads, d]."""

    def __init__(self, operands: Mapping[str, Operand], heads: Heads) -> None:
        self.operands, self.heads = operands, heads
        self.kv_head, self.group = axis("h", heads.kv), axis("g", heads.query // heads.kv)
        self.head = self.kv_head * self.group.size + self.group
        self.token = SEQUENCE * QUERY.size + QUERY
        self.rows = Layout((SEQUENCE.size, QUERY.size), (SEQUENCE, QUERY))
        self.query_count: Expr | None = None
        self.key_count: Expr | None = None

    def has(self, role: str) -> bool:
        return role in self.operands

    def at(self, role: str, *index: Like) -> Expr:
        return load(self.operands[role], *index)

    def length(self, starts: str) -> Expr:
        """Of this sequence, from cumulative lengths."""
        return self.at(starts, SEQUENCE + 1) - self.at(starts, SEQUENCE)

    def pack(self, query_starts: str | None, keys: Expr) -> None:
        """Make both [tokens, heads, d], and give each sequence its own number of keys."""
        if query_starts is not None:
            self.token = checked(self.at(query_starts, SEQUENCE) + QUERY, TOKENS)
            # A kernel would clamp the counts silently. Checking them makes that an error.
            self.query_count = checked(self.length(query_starts), QUERY.size + 1)
        self.key_count = checked(keys, KEY.size + 1)
        self.rows = Layout((TOKENS,), (self.token,))

    @property
    def past(self) -> Expr:
        """The keys before the first query, since the queries are a sequence's last tokens."""
        keys = KEY.size if self.key_count is None else self.key_count
        return keys - (QUERY.size if self.query_count is None else self.query_count)

    def window(self, left: int, right: int) -> list[Expr]:
        """How far a query sees to each side, where -1 is unbounded."""
        position = QUERY + self.past
        sides = ((left, position - left <= KEY), (right, position + right >= KEY))
        return [condition for reach, condition in sides if reach >= 0]

    def dropout(self, rate: float) -> Expr:
        if not self.has("seed"):
            return ONE
        noise = apply(Op.RANDOM, self.at("seed"), self.token * self.heads.query + self.head, KEY)
        return where(noise < rate, 0.0, 1 / (1 - rate) if rate < 1 else 0.0)

    def site(
        self,
        address: Address,
        score: Callable[[Expr], Expr],  # of the product
        visible: Iterable[Expr],  # conditions; those that are linear in KEY become a range
        dtype: torch.dtype,
        with_stats: bool,
        **fields: Any,
    ) -> Site:
        d, e = axis("d", self.heads.key_size), axis("e", self.heads.value_size)
        shape = (*self.rows.shape, self.kv_head.size * self.group.size)
        index = (*self.rows.index, self.head)
        place = (SEQUENCE, self.head, QUERY) if self.key_count is None else index
        product = dot(d, self.at("q", *place, d), address(0, d))
        return Site(
            tuple(self.operands.values()),
            batch=(SEQUENCE, self.kv_head),
            rows=(QUERY, self.group),
            key=KEY,
            feature=e,
            score=where(all_of(visible), score(product), -math.inf),
            value=address(1, e),
            dtype=dtype,
            out=Layout((*shape, e.size), (*index, e)),
            stats=Layout(shape, index) if with_stats else None,
            sink=self.at("s_aux", self.head) if self.has("s_aux") else None,
            empty_is_zero=True,
            query_count=self.query_count,
            key_count=self.key_count,
            **fields,
        )


def capped(score: Expr, cap: float | None) -> Expr:
    return apply(Op.TANH, score / float(cap)) * float(cap) if cap else score
