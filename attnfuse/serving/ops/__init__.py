"""flash-attn's and vLLM's functions. Every attention call becomes one of `ragged.py`."""
