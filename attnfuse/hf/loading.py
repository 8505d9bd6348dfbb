"""A model by its name or folder, and made-up inputs for one forward pass."""

import inspect
from typing import Any

import torch
import transformers
from torch import Tensor

_SAMPLES_PER_TOKEN = 320  # the usual stride of a speech model's convolutions


def load(name: str, attention: str, dtype: str, device: str) -> Any:
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("this machine has no GPU that PyTorch can use")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    saved_as = (config.architectures or ["AutoModel"])[0]
    kind = getattr(transformers, saved_as, transformers.AutoModel)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        kind = transformers.AutoModel
    model = kind.from_pretrained(name, attn_implementation=attention, dtype=getattr(torch, dtype))
    return model.to(device).eval()


def example_inputs(model: Any, batch: int, length: int) -> dict[str, Tensor]:
    formals = inspect.signature(model.forward).parameters
    names = [model.main_input_name]
    if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):
        names = ["input_ids", "pixel_values"]  # two towers
    if model.config.is_encoder_decoder and "decoder_input_ids" in formals:
        names.append("decoder_input_ids")
    random = torch.Generator().manual_seed(0)
    made = {name: _example(name, model.config, batch, length, random) for name in names}
    return {
        name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        for name, tensor in made.items()
    }


def _example(name: str, config: Any, batch: int, length: int, random: torch.Generator) -> Tensor:
    if name.endswith("input_ids"):
        text = config.get_text_config(decoder=name != "input_ids" or None)
        limits = (getattr(text, n, 0) for n in ("max_position_embeddings", "max_target_positions"))
        length = min([length, *(limit - 2 for limit in limits if limit and limit > 2)])
        vocabulary = min(getattr(text, "vocab_size", 100), 100)
        return torch.randint(vocabulary, (batch, length), generator=random)
    if name == "pixel_values":
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        shape = [getattr(vision, "num_channels", 3), *sides]
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        shape = [getattr(config, "num_mel_bins", 80), 2 * config.max_source_positions]
    elif name == "input_values" and hasattr(config, "conv_stride"):
        shape = [(length + 1) * _SAMPLES_PER_TOKEN]
    else:
        raise ValueError(f"its {name} cannot be made up; call attnfuse.explain with real inputs")
    return torch.randn(batch, *shape, generator=random)
