"""Putting attnfuse's back end in the place of vLLM's own."""

import warnings

from attnfuse.compat import vllm

_BACKENDS = "attnfuse.serving.vllm.backend"


def register() -> None:
    vllm.register(f"{_BACKENDS}.AttnfuseBackend", f"{_BACKENDS}.RefusedMLABackend")
    if vllm.backend_name() == "CUSTOM":
        message = "attnfuse: on a GPU, vLLM takes the plug-in only with --attention-backend CUSTOM"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
