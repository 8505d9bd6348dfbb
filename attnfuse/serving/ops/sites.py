"""The attention program for a call: where its keys lie, and what it adds to the scores."""

from functools import lru_cache

from attnfuse.ir import text
from attnfuse.ir.build import checked, convert
from attnfuse.ir.expr import ONE, ZERO, Expr, Like, Operand, apply, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site
from attnfuse.programs import formats
from attnfuse.programs.attention import KEY, QUERY, SEQUENCE, Batch, capped
from attnfuse.serving.ops.addresses import CAPACITY, POOL, in_pages, token_address
from attnfuse.serving.ops.calls import UNBOUNDED, Settings, name_of
from attnfuse.serving.ops.shapes import Form


@lru_cache(maxsize=1024)
def attention_program(form: Form, settings: Settings, with_stats: bool) -> str:
    return text.dumps(_ServedBatch(form, settings).build(with_stats))


class _ServedBatch(Batch):
    def __init__(self, form: Form, settings: Settings) -> None:
        named = {
            role: Operand(name_of(role, settings.caller), dtype) for role, dtype in form.operands
        }
        super().__init__(named, form.heads)
        self.form, self.settings, self.spans = form, settings, dict(form.spans)
        self.pack("cu_seqlens_q" if self.has("cu_seqlens_q") else None, self.keys())
        self.position = QUERY + self.past

    def at(self, role: str, *index: Like) -> Expr:
        if role in self.spans:
            spans = self.spans[role]
            trailing = index[len(index) - len(spans) :]
            index = tuple(entry if full else ZERO for entry, full in zip(trailing, spans))
        return super().at(role, *index)

    def descale(self, role: str) -> Expr:
        return self.at(role, SEQUENCE, self.kv_head) if self.has(role) else ONE

    def build(self, with_stats: bool) -> Site:
        settings = self.settings
        fields = {"weight": self.dropout(settings.dropout_p), "invariant": settings.invariant}
        return self.site(
            self.address, self.score, self.conditions(), settings.dtype, with_stats, **fields
        )

    def keys(self) -> Expr:
        if not self.has("seqused_k"):
            return self.length("cu_seqlens_k")
        used = self.at("seqused_k", SEQUENCE)
        if self.form.key_rank == 3:  # the next sequence's keys come right after
            return checked(used, self.length("cu_seqlens_k") + 1)
        return used - self.at("cache_leftpad", SEQUENCE) if self.has("cache_leftpad") else used

    def address(self, which: int, feature: Expr) -> Expr:
        place, head, x = self.place(), self.kv_head, self.form.chunk
        index = (*place, head, feature)
        if x:
            page, row = place
            index = (
                (page, head, feature, row)
                if which
                else (page, head, feature // x, row, feature % x)
            )
        found = formats.decoded(self.at("kv"[which], *index))
        return found * self.descale("v_descale") if which else found

    def place(self) -> tuple[Expr, ...]:
        """Where key j of sequence b lies in the pool."""
        j, page_size = KEY, self.form.page_size
        if self.form.key_rank == 3:
            return (checked(self.at("cu_seqlens_k", SEQUENCE) + j, POOL),)
        if self.has("topk_indices"):
            slot = checked(self.at("topk_indices", SEQUENCE, j), POOL * page_size)
            return in_pages(slot, page_size)
        if self.has("cache_leftpad"):
            j = checked(self.at("cache_leftpad", SEQUENCE) + j, CAPACITY)
        return token_address(self.operands, j, page_size, checked)

    def score(self, product: Expr) -> Expr:
        scale, cap = self.settings.scale, self.settings.softcap
        factor = self.descale("q_descale") * self.descale("k_descale")
        score = product * (factor * (self.heads.key_size**-0.5 if scale is None else scale))
        score = capped(score, max(cap, 0.0))
        if self.has("alibi_slopes"):
            behind = self.position - KEY
            if self.settings.alibi_sqrt:
                distance = apply(Op.SQRT, convert(apply(Op.MAX, behind, 0), "float"))
            else:
                distance = convert(apply(Op.ABS, behind), "float")
            score -= self.at("alibi_slopes", SEQUENCE, self.head) * distance
        if self.has("attn_mask") and self.mask().kind == "float":
            score += self.mask()
        return score

    def mask(self) -> Expr:
        return self.at("attn_mask", SEQUENCE, self.head, QUERY, KEY)

    def conditions(self) -> list[Expr]:
        settings, j = self.settings, KEY
        found = self.window(min(settings.left, UNBOUNDED), min(settings.right, UNBOUNDED))
        if self.has("mask_offset"):
            first, stop = (self.at("mask_offset", self.token, side) for side in (0, 1))
            found += [j >= first, j < stop]
        if self.has("attn_mask") and self.mask().kind == "bool":
            found.append(self.mask())
        if self.has("dynamic_causal"):
            flag = self.at("dynamic_causal", SEQUENCE)
            is_causal = flag if flag.kind == "bool" else ~apply(Op.EQ, flag, 0)
            found.append(j <= self.position + where(is_causal, 0, KEY.size + QUERY.size))
        if self.has("tree_mask"):
            new = apply(Op.MIN, apply(Op.MAX, j - self.past, 0), QUERY.size - 1)
            found.append((j < self.past) | ~self.at("tree_mask", SEQUENCE, QUERY, new))
        if settings.vert_stride > 1:
            found.append(self.in_sparse_pattern())
        return found

    def in_sparse_pattern(self) -> Expr:
        settings, step = self.settings, self.settings.sliding_step
        if step >= 0:
            offset = (self.head + settings.tp_rank * self.heads.query) * step + 1
        else:
            offset = (self.kv_head + settings.tp_rank * self.heads.kv) * -step + 1
        block, own = KEY // settings.sparse_block, self.position // settings.sparse_block
        vertical = apply(Op.EQ, (block + offset) % settings.vert_stride, 0)
        return (block > own - settings.local_blocks) | vertical
