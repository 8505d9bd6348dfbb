"""vLLM's `MLAAttention`: DeepSeek's attention, which caches one latent vector for each token.

With k = [W_k c, k_pe] and v = W_v c, a score is (W_k^T q_nope) . c + q_pe . k_pe, and the output
is W_v times the mean of c. So the cache is attended to as it lies, as one wide KV head.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attnfuse import stored
from attnfuse.serving.checks import INDICES, expect, invalid, require
from attnfuse.serving.invariance import is_batch_invariant, project_heads
from attnfuse.serving.layers import unified
from attnfuse.serving.layers.context import ForwardContext, refuse_unsupported
from attnfuse.serving.layers.layer import Call, Layer, State, by_heads, detached, scale_on
from attnfuse.serving.layers.projection import ProbedMatrix, plain_weight
from attnfuse.serving.layers.ranges import has_prefix_ranges
from attnfuse.serving.layers.specs import MLAAttentionSpec
from attnfuse.serving.ops import ragged, writes
from attnfuse.serving.ops.batches import locate, slots_of
from attnfuse.serving.ops.calls import Settings
from attnfuse.serving.ops.merge import merge_attn_states

_NAMES = "kv_cache,kv_c_normed,k_scale kv_cache,k_pe,k_scale"
_MOST_ABSORBED = 16  # queries in a sequence; longer chunks attend to themselves with narrow heads


class MLAAttention(Layer):
    """The absorbed weights are views of `kv_b_proj`'s, so they are never out of date."""

    def __init__(
        self,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        kv_b_proj: nn.Module,
        cache_config: Any = None,
        quant_config: Any = None,
        prefix: str = "",
        use_sparse: bool = False,
        indexer: Any = None,
        *,
        attn_backend: str | None = None,
    ) -> None:
        if use_sparse and not hasattr(indexer, "topk_indices_buffer"):
            raise invalid("indexer", "must have a topk_indices_buffer when use_sparse is set")
        super().__init__(prefix, 1, cache_config, quant_config, attn_backend)
        self.num_heads, self.scale = num_heads, float(scale)
        self.qk_nope_head_dim, self.qk_rope_head_dim = qk_nope_head_dim, qk_rope_head_dim
        self.q_lora_rank, self.kv_lora_rank = q_lora_rank, kv_lora_rank
        self.head_size = kv_lora_rank + qk_rope_head_dim
        self.head_size_v = self.v_head_dim = v_head_dim
        self.kv_b_proj, self.use_sparse, self.indexer = kv_b_proj, use_sparse, indexer
        self._probed = ProbedMatrix()
        self.claim_name()

    def __getstate__(self) -> stored.State:
        state = super().__getstate__()
        del state["_probed"]  # a copy's tensors lie elsewhere
        return state

    def restored(self, state: stored.State) -> stored.State:
        return state | {"_probed": ProbedMatrix()}

    @property
    def W_UK_T(self) -> Tensor:
        """[heads, qk_nope_head_dim, kv_lora_rank]"""
        return self._absorbed(self.state(), self._k_scale.new_empty(0, dtype=self.dtype))[0]

    @property
    def W_UV(self) -> Tensor:
        """[heads, kv_lora_rank, v_head_dim]"""
        return self._absorbed(self.state(), self._k_scale.new_empty(0, dtype=self.dtype))[1]

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Settle the scales, check `kv_b_proj`, and read it anew if it is quantised."""
        self.state()
        super().process_weights_after_loading(act_dtype)
        self._probed = ProbedMatrix()

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._probed = ProbedMatrix()

    def state(self) -> State:
        projection = self.kv_b_proj
        if getattr(projection, "bias", None) is not None:
            raise invalid("kv_b_proj", "cannot have a bias")
        if (weight := plain_weight(projection)) is not None:
            weight = self._checked(detached("kv_b_proj.weight", weight))
        cache, second = self.cache_tensors()
        if second is not None:
            raise invalid("kv_cache", "of an MLAAttention must be one tensor")
        scale = self._k_scale if self.quantised else None
        chosen = self.indexer.topk_indices_buffer if self.use_sparse else None
        return State(cache, k_scale=scale, kv_b_proj=weight, topk_indices=chosen)

    def _checked(self, weight: Tensor) -> Tensor:
        rows = self.num_heads * (self.qk_nope_head_dim + self.v_head_dim)
        expect("kv_b_proj.weight", weight, (rows, self.kv_lora_rank))
        return weight

    def _absorbed(self, state: State, like: Tensor) -> tuple[Tensor, Tensor]:
        """In the wider of their own dtype and that of `like`."""
        weight = state.kv_b_proj
        if weight is None:
            weight = self._checked(self._probed.of(self.kv_b_proj, self.kv_lora_rank, like))
        if weight.dtype != like.dtype:
            weight = weight.to(torch.promote_types(weight.dtype, like.dtype))
        sizes = self.qk_nope_head_dim, self.v_head_dim
        keys, values = weight.unflatten(0, (self.num_heads, -1)).split_with_sizes(sizes, 1)
        if weight.is_cpu and weight.dtype == torch.bfloat16:
            values = values.contiguous()  # or oneDNN copies the transposed view, ten times slower
        return keys, values.mT

    def get_kv_cache_spec(self, vllm_config: Any = None) -> MLAAttentionSpec:
        sizes = self.head_size, self.kv_lora_rank
        return MLAAttentionSpec(self.page_size(vllm_config), 1, *sizes, self.cache_dtype())

    def forward(
        self,
        q: Tensor,  # [tokens, heads, qk_nope_head_dim + qk_rope_head_dim]
        kv_c_normed: Tensor,  # [tokens, kv_lora_rank]
        k_pe: Tensor,  # [tokens, 1, qk_rope_head_dim]
        output_shape: Sequence[int] | None = None,
    ) -> Tensor:
        q = by_heads("q", q, self.num_heads, self.qk_nope_head_dim + self.qk_rope_head_dim, q)
        latent = by_heads("kv_c_normed", kv_c_normed, 1, self.kv_lora_rank, q)[:, 0]
        k_pe = by_heads("k_pe", k_pe, 1, self.qk_rope_head_dim, q)
        expect("kv_c_normed", latent, (q.shape[0], None))
        expect("k_pe", k_pe, (q.shape[0], None, None))
        output, name, token = self.new_output(q, output_shape), self.layer_name, self.cache_token
        state = self.state_for(q)
        if self.may_calibrate:
            unified.maybe_calc_kv_scales(q, latent, k_pe, name, token, *self.scales())
        written = unified.update(self, state, token, latent, k_pe)
        reads = written, token, state.topk_indices, self.v_head_dim, *state[:-1]
        if output is None:
            return unified.unified_mla_attention(q, latent, k_pe, name, *reads).flatten(1)
        unified.unified_mla_attention_with_output(q, latent, k_pe, output, name, None, None, *reads)
        return output

    def calc_kv_scales(self, query: Tensor, key: Tensor | None, value: Tensor | None) -> None:
        """One scale has to cover both parts of the cached vector."""
        if key is not None and value is not None:
            super().calc_kv_scales(query, torch.cat([key, value.flatten(1)], 1), key)
        else:
            super().calc_kv_scales(query, None, None)

    def _cache(self, state: State, metadata: Any) -> Tensor:
        refuse_unsupported(metadata)
        if has_prefix_ranges(metadata):
            raise invalid("mm_prefix_range", "is not supported by MLAAttention")
        cache = self.cache_in(state)
        expect("kv_cache", cache, (None, None, self.head_size))
        return cache[:, :, None]

    def store(
        self, context: ForwardContext, state: State, key: Tensor, value: Tensor, slots: Tensor
    ) -> None:
        cache, dtype = (
            self._cache(state, context.metadata_for(self.layer_name)),
            self.kv_cache_dtype,
        )
        self.check_batch(context, cache, key.shape[0])
        parts = cache.split_with_sizes((self.kv_lora_rank, self.qk_rope_head_dim), 3)
        sources = [x[:, None] if x.ndim == 2 else x for x in (key, value)]
        scales = [scale_on(state.k_scale, key.device)] * 2 if self.quantised else []
        writes.write(parts, sources, scales, slots, dtype, _NAMES, self.attn_backend)

    def attend(self, context: ForwardContext, state: State, metadata: Any, *inputs: Any) -> Tensor:
        q, latent, k_pe = inputs
        to_latent, to_values = self._absorbed(state, q)
        cache, nope = self._cache(state, metadata), self.qk_nope_head_dim
        causal = getattr(metadata, "causal", True)
        wide = torch.cat([project_heads(q[..., :nope], to_latent), q[..., nope:]], 2)
        settings = Settings("layer", q.dtype, self.scale, right=0 if causal else -1)
        call = self.paged_call(metadata, wide, cache, cache[..., : self.kv_lora_rank], settings)
        if self.quantised:
            scale = scale_on(state.k_scale, q.device)
            call[0].update(k_descale=scale, v_descale=scale)
        if self.use_sparse:
            self.check_batch(context, cache, q.shape[0])
            call = _one_query_each(call, state.topk_indices)
        elif causal and call[1] > _MOST_ABSORBED and self._may_expand(context):
            latent = latent.to(to_latent.dtype)
            keys = torch.einsum("tr,hnr->thn", latent, to_latent).to(q.dtype)
            k_pe = k_pe.reshape(len(q), 1, self.qk_rope_head_dim).expand(-1, self.num_heads, -1)
            values = torch.einsum("tr,hrv->thv", latent, to_values).to(q.dtype)
            return self._prefill(call, q, torch.cat([keys, k_pe], 2), values, to_values)
        mean = ragged.run(*call, kernel=self.attn_backend)[0]
        return project_heads(mean, to_values).contiguous()

    def _may_expand(self, context: ForwardContext) -> bool:
        """This step's tokens can stand in for the cache's only if they were stored there."""
        return not is_batch_invariant() and context.slots_for(self.layer_name) is not None

    def _prefill(self, call: Call, q: Tensor, k: Tensor, v: Tensor, to_values: Tensor) -> Tensor:
        """Attend to this step's tokens with their own keys, and to earlier ones in the cache."""
        tensors, max_q, max_k, settings = call
        starts = tensors["cu_seqlens_q"]
        # A sequence may have fewer keys than queries: an idle one has none.
        lengths, queries = tensors["seqused_k"], starts.diff()
        new = torch.minimum(lengths, queries)
        key_starts = torch.cat([starts[1:] - new, starts[-1:]])
        fresh = {"q": q, "k": k, "v": v, "cu_seqlens_q": starts, "cu_seqlens_k": key_starts}
        fresh["seqused_k"] = new
        own = settings._replace(caller="encoder")
        out, stats = ragged.run(fresh, max_q, max_q, own, True, self.attn_backend)
        earlier = tensors | {"seqused_k": lengths - new}
        mean, cached_stats = ragged.run(
            earlier, max_q, max_k, settings._replace(right=-1), True, self.attn_backend
        )
        cached = project_heads(mean, to_values), ragged.log_sum_exp(cached_stats)
        merge_attn_states(out, *cached, out, ragged.log_sum_exp(stats))
        return out


def _one_query_each(call: Call, indices: Tensor | None) -> Call:
    """Make each token a sequence whose keys are the slots that it chose. -1 chooses nothing."""
    tensors, tokens = dict(call[0]), call[0]["q"].shape[0]
    if indices is None:
        raise invalid("topk_indices_buffer", "is needed when use_sparse is set")
    if tensors["seqused_k"].numel() == 0 or tensors["block_table"].numel() == 0:
        return call  # there is no key to choose
    indices = indices[:tokens]
    expect("topk_indices_buffer", indices, (tokens, None), INDICES, tensors["q"].device)
    sequence, _, live = locate(tensors.pop("cu_seqlens_q"), tokens)
    live &= tensors["seqused_k"][sequence] > 0  # an idle slot's row holds anything
    indices = torch.where(live[:, None], indices, -1).sort(descending=True).values
    inside = indices < tensors["seqused_k"][sequence, None]
    require(inside, "topk_indices_buffer", "holds a position past the end of its sequence")
    table, page = tensors.pop("block_table"), tensors["k"].shape[1]
    positions = torch.where(inside, indices, 0).clamp(min=0)
    tensors["topk_indices"] = slots_of(table, sequence[:, None], positions, page)
    tensors["seqused_k"] = (indices >= 0).sum(1)
    return tensors, 1, indices.shape[1], call[3]._replace(right=-1)
