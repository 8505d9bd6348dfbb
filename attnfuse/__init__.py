"""A torch.compile backend that turns plain PyTorch attention into fused, paged kernels."""

import importlib
from types import ModuleType

from attnfuse.errors import UnfusedAttention
from attnfuse.explaining import explain
from attnfuse.exporting import export, fill_cache
from attnfuse.report.records import Report

__version__ = "0.2.0"
__all__ = ["Report", "UnfusedAttention", "__version__", "explain", "export", "fill_cache"]


def __getattr__(name: str) -> ModuleType:
    """`attnfuse.hf` needs transformers, and `attnfuse.serving` defines ops, so both load late."""
    if name in ("hf", "serving"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
