"""The name under which `attnfuse.serving.packed_linear` was first released."""

from attnfuse.compat.onednn import packed_linear

__all__ = ["packed_linear"]
