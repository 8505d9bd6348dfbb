"""The entry point that vLLM calls in each of its processes.

It lies outside the package, since importing `attnfuse` imports torch and registers ops.
"""

import os


def register() -> None:
    if os.environ.get("ATTNFUSE_VLLM") != "1":
        return
    try:
        from attnfuse.serving.vllm import plugin
    except (ImportError, AttributeError) as error:
        problem = f"attnfuse: the plug-in does not fit this vLLM ({error}): unset ATTNFUSE_VLLM"
        raise RuntimeError(problem) from error
    plugin.register()
