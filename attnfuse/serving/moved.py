"""Pickles name a class by its module, and version 0.1 kept these directly in `serving`."""

import importlib
import sys

_FOLDERS = {
    "layers": ("attention", "context", "mla", "specs"),
    "ops": ("append", "caches", "companions", "flash", "merge", "paged"),
}


def keep_old_names() -> None:
    for folder, names in _FOLDERS.items():
        for name in names:
            module = importlib.import_module(f"attnfuse.serving.{folder}.{name}")
            sys.modules[f"attnfuse.serving.{name}"] = module
