"""Opening what users stored with an earlier release: exported programs, and pickles.

`tests/stored/` has files of each form. Enabled models need transformers, so their migration is in
`hf/stored.py`.
"""

import importlib
import inspect
import sys
from types import ModuleType
from typing import Any

State = dict[str, Any]

# A pickle names a class by its module, and the first release kept these directly in `serving`.
_MOVED_TO = {
    "layers": ("attention", "context", "mla", "specs"),
    "ops": ("append", "caches", "companions", "flash", "merge", "paged"),
}


def upgraded_program(text: str, version: int) -> str:
    """An exported program's text in the current version of the format."""
    if version < 2:
        text = text.replace("softmax=False", "reductions=[sum]")
    return text


def pickle_by_public_names(package: ModuleType) -> None:
    """Have pickles name the package itself, so that its files can move without breaking them."""
    for name in package.__all__:
        public = getattr(package, name)
        if inspect.isclass(public) or inspect.isfunction(public):
            public.__module__ = package.__name__


def keep_old_serving_modules() -> None:
    for folder, names in _MOVED_TO.items():
        for name in names:
            module = importlib.import_module(f"attnfuse.serving.{folder}.{name}")
            sys.modules[f"attnfuse.serving.{name}"] = module


def upgraded_layer(state: State) -> State:
    """The state of a pickled `Attention` or `MLAAttention`, as this release would have saved it."""
    state = {"_retired": {}, "_asked_to_calibrate": state["calculate_kv_scales"]} | state
    # The first release kept copies of MLA's absorbed weights, and the sinks without their owner.
    for name in ("W_UK_T", "W_UV"):
        state["_buffers"].pop(name, None)
    if isinstance(state.get("_sinks"), tuple):
        (sinks,) = state["_sinks"]
        ownerless = {"table": {"given": sinks}, "name": "given", "has_owner": False}
        state |= {"_sinks": None if sinks is None else ownerless, "_late_slopes": None}
    # The second saved `layers.borrowed.Borrowed` and `layers.projection.ProbedMatrix` objects.
    for name in ("_sinks", "_late_slopes"):
        if hasattr(state.get(name), "table"):
            state[name] = vars(state[name])
    state.pop("_probed", None)
    return state
