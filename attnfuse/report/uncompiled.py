"""Noticing attention that runs in eager mode, outside every compiled graph."""

import traceback
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from attnfuse.compat import dispatch
from attnfuse.passes.capture.trace import PRODUCTS, SOFTMAXES
from attnfuse.report.code import is_users
from attnfuse.report.records import LeftAlone, Location

_WHOLE = ("_scaled_dot_product", "_native_multi_head_attention", "_transformer_encoder_layer")
_REASON = "it never reached the backend: Dynamo ran this code in eager mode"
_ADVICE = (
    "look for torch.compiler.disable, a graph break inside a loop, or the recompile limit "
    "(TORCH_LOGS=graph_breaks,recompiles shows them)"
)


class Watcher(dispatch.DispatchMode):
    """Follows each softmax's result until it meets a product."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[Location, LeftAlone] = {}
        self._weights = WeakIdKeyDictionary()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = dispatch.op_name(func)
        sources = [self._weights[t] for t in dispatch.tensors_in(args) if t in self._weights]
        if name.lstrip("_").startswith(tuple(prefix.lstrip("_") for prefix in _WHOLE)):
            self._note(_caller())
        elif name in PRODUCTS or name in ("matmul", "einsum"):
            for where in sources:
                self._note(where)
        elif name in SOFTMAXES or name == "softmax":
            self._weights[result] = _caller()
        elif sources and name != "topk":
            for tensor in dispatch.tensors_in(result):
                self._weights[tensor] = sources[0]
        return result

    def _note(self, where: Location) -> None:
        self.found.setdefault(where, LeftAlone(where, _REASON, _ADVICE, is_attention=True))


def _caller() -> Location:
    frames = (f for f in reversed(traceback.extract_stack()) if f.filename != __file__)
    frame = next(frame for frame in frames if is_users(frame.filename))
    return Location(frame.filename, frame.lineno or 0, frame.line or "")
