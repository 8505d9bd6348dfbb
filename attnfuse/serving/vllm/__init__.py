"""The vLLM plug-in. Its modules import vLLM, and only `attnfuse_vllm` imports them."""
