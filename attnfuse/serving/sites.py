"""The attention program for a call. Layouts are address maps, and features are scores."""

import math
from functools import lru_cache

from attnfuse.ir import text
from attnfuse.ir.build import ONE, ZERO, all_of, apply, axis, convert, dot, load, param, where
from attnfuse.ir.expr import Expr, Operand
from attnfuse.ir.program import Layout, Site
from attnfuse.serving.calls import UNBOUNDED, Settings, name_of
from attnfuse.serving.shapes import Sizes, Static

BATCH, QUERIES, KEYS, TOKENS, POOL, ROWS, CAPACITY = map(param, range(len(Sizes._fields)))


@lru_cache(maxsize=1024)
def attention_program(static: Static, settings: Settings, with_stats: bool) -> str:
    return text.dumps(_Builder(static, settings).site(with_stats))


def _checked(index: Expr, size: Expr) -> Expr:
    return apply("checked", index, size)


class _Builder:
    def __init__(self, static: Static, settings: Settings) -> None:
        self.static, self.settings, self.spans = static, settings, dict(static.spans)
        self.operands = {
            role: Operand(name_of(role, settings.caller), dtype) for role, dtype in static.operands
        }
        self.b, self.i, self.j = axis("b", BATCH), axis("i", QUERIES), axis("j", KEYS)
        self.h, self.g = axis("h", static.kv_heads), axis("g", static.heads // static.kv_heads)
        self.head = self.h * self.g.size + self.g
        # A kernel would clamp the counts silently. Checking them makes that an error.
        self.queries, self.token = QUERIES, self.b * QUERIES + self.i
        if self.has("cu_seqlens_q"):
            self.queries = _checked(self.step("cu_seqlens_q"), QUERIES + 1)
            self.token = _checked(self.at("cu_seqlens_q", self.b) + self.i, TOKENS)
        self.keys = _checked(self.key_count(), KEYS + 1)
        self.position = self.i + (self.keys - self.queries)

    def has(self, role: str) -> bool:
        return role in self.operands

    def at(self, role: str, *index: Expr | int) -> Expr:
        if role in self.spans:
            spans = self.spans[role]
            trailing = index[len(index) - len(spans) :]
            index = tuple(entry if full else ZERO for entry, full in zip(trailing, spans))
        return load(self.operands[role], *index)

    def step(self, cumulative: str) -> Expr:
        return self.at(cumulative, self.b + 1) - self.at(cumulative, self.b)

    def descale(self, role: str) -> Expr:
        return self.at(role, self.b, self.h) if self.has(role) else ONE

    def site(self, with_stats: bool) -> Site:
        d, e = axis("d", self.static.head_size), axis("e", self.static.value_size)
        key, value = self.key_and_value(d, e)
        score = self.score(dot(d, self.at("q", self.token, self.head, d), key))
        shape, index = (TOKENS, self.h.size * self.g.size), (self.token, self.head)
        return Site(
            tuple(self.operands.values()),
            batch=(self.b, self.h),
            rows=(self.i, self.g),
            key=self.j,
            feature=e,
            score=where(all_of(self.conditions()), score, -math.inf),
            value=value * self.descale("v_descale"),
            dtype=self.settings.dtype,
            out=Layout((*shape, e.size), (*index, e)),
            stats=Layout(shape, index) if with_stats else None,
            weight=self.dropout() if self.has("seed") else ONE,
            sink=self.at("s_aux", self.head) if self.has("s_aux") else None,
            empty_is_zero=True,
            query_count=self.queries if self.has("cu_seqlens_q") else None,
            key_count=self.keys,
            invariant=self.settings.invariant,
        )

    def key_count(self) -> Expr:
        if not self.has("seqused_k"):
            return self.step("cu_seqlens_k")
        used = self.at("seqused_k", self.b)
        if self.static.key_rank == 3:  # the next sequence's keys come right after
            return _checked(used, self.step("cu_seqlens_k") + 1)
        return used - self.at("cache_leftpad", self.b) if self.has("cache_leftpad") else used

    def key_and_value(self, d: Expr, e: Expr) -> tuple[Expr, Expr]:
        place, h, x = self.place(), self.h, self.static.chunk
        if x:
            page, row = place
            return self.at("k", page, h, d // x, row, d % x), self.at("v", page, h, e, row)
        return self.at("k", *place, h, d), self.at("v", *place, h, e)

    def place(self) -> tuple[Expr, ...]:
        """Where key j of sequence b lies in the pool."""
        row, j, page = self.b, self.j, self.static.page_size
        if self.static.key_rank == 3:
            return (_checked(self.at("cu_seqlens_k", row) + j, POOL),)
        if self.has("topk_indices"):
            slot = _checked(self.at("topk_indices", row, j), POOL * page)
            return slot // page, slot % page
        if self.has("cache_leftpad"):
            j = _checked(self.at("cache_leftpad", row) + j, CAPACITY)
        if self.has("cache_batch_idx"):
            row = _checked(self.at("cache_batch_idx", row), ROWS)
        if self.has("block_table"):
            return _checked(self.at("block_table", row, j // page), POOL), j % page
        return row, j

    def score(self, product: Expr) -> Expr:
        scale, cap = self.settings.scale, self.settings.softcap
        factor = self.descale("q_descale") * self.descale("k_descale")
        score = product * (factor * (self.static.head_size**-0.5 if scale is None else scale))
        if cap > 0:
            score = apply("tanh", score / cap) * cap
        if self.has("alibi_slopes"):
            behind = self.position - self.j
            if self.settings.alibi_sqrt:
                distance = apply("sqrt", convert(apply("max", behind, 0), "float"))
            else:
                distance = convert(apply("abs", behind), "float")
            score -= self.at("alibi_slopes", self.b, self.head) * distance
        if self.has("attn_mask") and self.mask().kind == "float":
            score += self.mask()
        return score

    def mask(self) -> Expr:
        return self.at("attn_mask", self.b, self.head, self.i, self.j)

    def conditions(self) -> list[Expr]:
        """Those that are linear in j become each row's range of keys."""
        settings, j, found = self.settings, self.j, []
        if settings.left >= 0:
            found.append(j >= self.position - min(settings.left, UNBOUNDED))
        if settings.right >= 0:
            found.append(j <= self.position + min(settings.right, UNBOUNDED))
        if self.has("mask_offset"):
            first, stop = (self.at("mask_offset", self.token, side) for side in (0, 1))
            found += [j >= first, j < stop]
        if self.has("attn_mask") and self.mask().kind == "bool":
            found.append(self.mask())
        if settings.vert_stride > 1:
            found.append(self.in_sparse_pattern())
        return found

    def in_sparse_pattern(self) -> Expr:
        settings, step = self.settings, self.settings.sliding_step
        if step >= 0:
            offset = (self.head + settings.tp_rank * self.static.heads) * step + 1
        else:
            offset = (self.h + settings.tp_rank * self.static.kv_heads) * -step + 1
        block, own = self.j // settings.sparse_block, self.position // settings.sparse_block
        vertical = apply("eq", (block + offset) % settings.vert_stride, 0)
        return (block > own - settings.local_blocks) | vertical

    def dropout(self) -> Expr:
        rate, row = self.settings.dropout_p, self.token * self.static.heads + self.head
        return where(apply("random", self.at("seed"), row, self.j) < rate, 0.0, 1 / (1 - rate))
