"""One step's batch, which vLLM describes once for all the layers."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from attnfuse.compat import vllm
from attnfuse.serving.ops.calls import Tensors
from attnfuse.serving.ops.shapes import Extents


@dataclass
class Step:
    """The fields have vLLM's names, since its model runners read some of them."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    max_seq_len: int
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor  # a tensor has a flag for each sequence
    # By kind of layer: the program and its ints, which the first such layer works out.
    programs: dict[Any, tuple[str, Extents]] = field(default_factory=dict)

    def tensors(self) -> Tensors:
        found = {
            "cu_seqlens_q": self.query_start_loc,
            "seqused_k": self.seq_lens,
            "block_table": self.block_table,
        }
        return found | {"dynamic_causal": self.causal} if isinstance(self.causal, Tensor) else found


class StepBuilder(vllm.AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        batch = common_attn_metadata
        return Step(
            batch.num_actual_tokens,
            batch.max_query_len,
            batch.query_start_loc,
            batch.max_seq_len,
            batch.seq_lens,
            batch.block_table_tensor,
            batch.slot_mapping,
            batch.causal,
        )
