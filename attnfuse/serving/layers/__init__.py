"""vLLM's attention layers, made of the ops."""
