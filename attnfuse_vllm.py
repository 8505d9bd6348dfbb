"""The entry point that vLLM calls in each of its processes.

It lies outside the package, since importing `attnfuse` imports torch and registers ops.
"""

import os


def register() -> None:
    if os.environ.get("ATTNFUSE_VLLM") == "1":
        from attnfuse.serving.vllm import plugin

        plugin.register()
