"""One step's batch, which vLLM describes once for all the layers."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from attnfuse.compat import vllm


@dataclass
class StepMetadata:
    """The fields have vLLM's names, since its model runners read some of them."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    max_seq_len: int
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor  # a tensor has a flag for each sequence


class StepBuilder(vllm.AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> StepMetadata:
        batch = common_attn_metadata
        return StepMetadata(
            batch.num_actual_tokens,
            batch.max_query_len,
            batch.query_start_loc,
            batch.max_seq_len,
            batch.seq_lens,
            batch.block_table_tensor,
            batch.slot_mapping,
            batch.causal,
        )
