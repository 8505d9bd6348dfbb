"""Transformers architectures, shrunk and with random weights, and inputs for them."""

import inspect
import re
from typing import Any

import torch
from torch import Tensor

from attnfuse.hf.loading import example_inputs

FAMILIES = {
    "decoders": """apertus arcee biogpt bitnet bloom codegen cohere cohere2 ctrl deepseek_v2
        deepseek_v3 diffllama doge ernie4_5 exaone4 falcon gemma gemma2 gemma3_text glm glm4 gpt2
        gpt_bigcode gpt_neox gpt_neox_japanese gpt_oss gptj granite granitemoe helium jetmoe lfm2
        llama llama4_text ministral mistral mixtral mpt nemotron olmo olmo2 olmoe openai-gpt opt
        persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3 stablelm
        starcoder2 vaultgemma xglm""",
    "encoders": """albert bert big_bird camembert canine convbert data2vec-text deberta deberta-v2
        distilbert electra ernie flaubert ibert layoutlm longformer luke markuplm megatron-bert
        mobilebert modernbert mpnet nystromformer rembert roberta roberta-prelayernorm roformer
        splinter squeezebert tapas xlm xlm-roberta xlnet""",
    "encoder-decoders": """bart bigbird_pegasus blenderbot blenderbot-small led longt5 m2m_100 mbart
        mt5 mvp pegasus pegasus_x plbart prophetnet switch_transformers t5 umt5""",
    "vision": """beit clip_vision_model data2vec-vision deit dinov2 dinov2_with_registers dinov3_vit
        ijepa siglip_vision_model vit vit_msn vitdet""",
    "audio": """data2vec-audio hubert sew sew-d unispeech wav2vec2 wav2vec2-conformer
        wavlm whisper""",
}

# A pattern for the whole name of a config's field, and the value that such a field gets.
_SMALL: dict[str, Any] = {
    r"(\w+_)?vocab_size": 160,
    r"(num_hidden|num|n|(num_)?(en|de)coder)_layers?": 2,
    r"num_key_value_heads": 2,
    r"((num_)?((en|de)coder_)?attention|num|n)_heads?": 4,
    r"(pooler_|true_)?hidden_size|d_model|n_embd|dim|emb_dim|word_embed_proj_dim": 64,
    r"((in|out)put_)?embedding_size|intra_bottleneck_size": 64,
    r"head_dim|d_kv|d_head|kv_channels|v_head_dim|qk_nope_head_dim": 16,
    r"rotary_dim|qk_rope_head_dim": 8,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_?ff|d_inner|hidden_dim": 80,
    r"(q|kv)_lora_rank": 24,
    r"num(_local)?_experts|n_routed_experts": 4,
    r"num_experts_per_tok": 2,
    r"n_group|topk_group|first_k_dense_replace|num_sparse_(en|de)coder_layers": 1,
    r"(pretrain_)?image_size": 64,
    r"max_source_positions": 30,
    r"(sliding|attention)_window|local_attention": 8,
}
_NEEDED = ("num_experts_per_tok", "head_dim", "num_key_value_heads")  # even if None by default
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_FLOAT32_ONLY = ("xlnet",)  # in bfloat16, transformers' own code raises


def dtypes(name: str) -> tuple[torch.dtype, ...]:
    return (torch.float32,) if name in _FLOAT32_ONLY else (torch.float32, torch.bfloat16)


def build(name: str, attention: str = "eager", dtype: torch.dtype = torch.float32) -> Any:
    from transformers import AutoConfig, AutoModel

    defaults, fields = AutoConfig.for_model(name).to_dict(), {}
    for field, value in defaults.items():
        small = next((n for pattern, n in _SMALL.items() if re.fullmatch(pattern, field)), None)
        if small is not None and (isinstance(value, int) or field in _NEEDED):
            fields[field] = small
        elif field.endswith("token_id") and isinstance(value, int):
            fields[field] = min(value, 3)
        elif field == "conv_dim":
            fields[field] = [32] * len(value)
    config = AutoConfig.for_model(name, **fields | (_LATENT if "kv_lora_rank" in fields else {}))
    torch.manual_seed(0)
    model = AutoModel.from_config(config, attn_implementation=attention, dtype=dtype).eval()
    with torch.no_grad():  # freshly made weights give almost even attention, which hides faults
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.normal_(std=weight.shape[1] ** -0.5)
    return model


def inputs(model: Any, is_padded: bool) -> dict[str, Tensor] | None:
    """Two sequences, the second with a quarter of padding. None if the model takes no padding."""
    made = example_inputs(model, batch=2, length=32)
    if not is_padded:
        return made
    name = model.main_input_name
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    if not takes_mask or name not in ("input_ids", "input_values"):
        return None
    mask = torch.ones_like(made[name], dtype=torch.long)
    mask[1, -mask.shape[1] // 4 :] = 0
    pads_left = model.config.model_type in FAMILIES["decoders"].split()  # as `generate` needs
    return made | {"attention_mask": mask.flip(1) if pads_left else mask}
