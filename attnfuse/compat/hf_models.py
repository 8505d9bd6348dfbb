"""The private parts of transformers' configs and paged cache."""

from typing import Any

ATTENTION = "_attn_implementation"


def attention_of(config: Any) -> str:
    return config._attn_implementation


def set_attention(config: Any, name: str, in_sub_configs: bool) -> None:
    setattr(config, "_attn_implementation" + "_internal" * (not in_sub_configs), name)


def token_views(allocator: Any, layer: int) -> Any:
    """A layer's keys and values as [slots, heads, d]."""
    return (getattr(allocator, "_latent_token_views", None) or allocator._kv_token_views)[layer]
