"""One step's batch, which vLLM describes once for all the layers."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat import vllm
from attnfuse.runtime import lowerings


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

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """A graph keeps the longest query of its capture, which is exact for a batch of decodes.
        The reference, which stands in where there are no kernels, cannot be captured."""
        device = torch.device(vllm_config.device_config.device_type)
        has_kernels = device.type == "cuda" and lowerings.why_no_kernels(device) is None
        support = vllm.AttentionCGSupport
        return support.UNIFORM_BATCH if has_kernels else support.NEVER

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> StepMetadata:
        """A replay finds its lengths in vLLM's tensors, and they may be as long as any."""
        step = self.build(0, common_attn_metadata)
        return replace(step, max_seq_len=self.vllm_config.model_config.max_model_len)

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
