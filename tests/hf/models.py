"""Small models with random weights, one for each kind of attention and cache."""

import copy
import inspect
import itertools

import torch
import transformers

import attnfuse.hf

# Release 5.27 calls it `cache`, and earlier ones `past_key_values`.
_FORMALS = inspect.signature(transformers.LlamaForCausalLM.forward).parameters
CACHE = "cache" if "cache" in _FORMALS else "past_key_values"
SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
HYBRID = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
LATENT |= {"v_head_dim": 12, "num_key_value_heads": 4, "head_dim": 8, "first_k_dense_replace": 2}
FAMILIES = {
    "llama": {},
    "gpt2": {"n_inner": 96},
    "mistral": {"sliding_window": 8},
    "gemma2": {**HYBRID, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gpt_oss": {**HYBRID, **EXPERTS},
    "deepseek_v3": LATENT,
    "diffllama": {"sliding_window": None},
    "qwen3": {},
    "mixtral": EXPERTS,
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.2},
    "bloom": {},  # ALiBi, and no attention interface
    "mpt": {"n_heads": 4},  # it computes on its mask
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 1,
        "num_experts_per_tok": 1,
        "use_mamba_kernels": False,
    },
    "llama4_text": {**EXPERTS, "attention_chunk_size": 4, "intermediate_size_mlp": 96},
}


def causal_lm(family, attention="eager", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.eval()


def t5(attention="eager", layers=2):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": layers, "num_heads": 4}
    tokens = {"vocab_size": 128, "decoder_start_token_id": 0, "eos_token_id": None}
    config = transformers.T5Config(**sizes, **tokens, initializer_factor=3.0)
    kind = transformers.AutoModelForSeq2SeqLM
    return kind.from_config(config, attn_implementation=attention).eval()


def gemma3_with_vision(attention="eager"):
    """Token 1 stands for a quarter of an image, and an image's tokens all see one another."""
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=SIZES | HYBRID, vision_config=vision, mm_tokens_per_image=4, image_token_index=1
    )
    kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(config, attn_implementation=attention).eval()
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # it starts at zero, which would hide the image
            torch.nn.init.normal_(weight)
    return model


def with_image(rows):
    inputs = left_padded([row[:2] + [1] * 4 + row[2:] for row in rows])
    pixels = torch.randn(len(rows), 3, 8, 8, generator=torch.Generator().manual_seed(2))
    return inputs | {"pixel_values": pixels, "token_type_ids": (inputs["input_ids"] == 1).long()}


def enabled(model, backend="attnfuse_eager", **more):
    options = {"strict": True}
    return attnfuse.hf.enable(copy.deepcopy(model), backend=backend, options=options, **more)


def with_graphs(model, backend="attnfuse_eager"):
    """Each block is compiled, as it is on a GPU."""
    return enabled(model, backend, mode="default")


def generate(model, rows, steps=12, **options):
    torch.manual_seed(3)
    inputs = rows if isinstance(rows, dict) else left_padded(rows)
    return model.generate(**inputs, max_new_tokens=steps, **options)


class EachStep:
    """A streamer that calls `action(step)`. Step 0 comes before the prompt runs."""

    def __init__(self, action):
        self.action, self.steps = action, itertools.count()

    def put(self, tokens):
        self.action(next(self.steps))

    def end(self):
        pass


def prompts(*lengths):
    random = torch.Generator().manual_seed(1)
    return [torch.randint(2, 128, (length,), generator=random).tolist() for length in lengths]


def left_padded(rows):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}
