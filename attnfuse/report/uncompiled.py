"""Noticing attention that runs in eager mode, outside every compiled graph."""

import itertools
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
_CAUSAL_ADVICE = (
    "pass True or False as {}: without it, PyTorch reads the mask on the host to see whether it is "
    "causal, which Dynamo cannot trace"
)


class Watcher(dispatch.DispatchMode):
    """Follows each softmax's result until it meets a product."""

    def __init__(self) -> None:
        super().__init__()
        self._places: dict[Location, None] = {}
        self._advice = _ADVICE
        self._weights = WeakIdKeyDictionary()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = dispatch.op_name(func)
        sources = [self._weights[t] for t in dispatch.tensors_in(args) if t in self._weights]
        if name == "_local_scalar_dense" and (argument := _causal_argument()):
            self._advice = _CAUSAL_ADVICE.format(argument)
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
        self._places[where] = None

    @property
    def found(self) -> list[LeftAlone]:
        return [
            LeftAlone(where, _REASON, self._advice, is_attention=True) for where in self._places
        ]


def _causal_argument() -> str | None:
    """The argument whose absence makes `nn.Transformer` or one of its halves look at a mask."""
    for caller, callee in itertools.pairwise(traceback.extract_stack()):
        if callee.name == "_detect_is_causal_mask":
            is_decoder = "tgt_is_causal" in (caller.line or "")
            return "tgt_is_causal" if is_decoder else "is_causal (to nn.Transformer, src_is_causal)"
    return None


def _caller() -> Location:
    frames = (f for f in reversed(traceback.extract_stack()) if f.filename != __file__)
    frame = next(frame for frame in frames if is_users(frame.filename))
    return Location(frame.filename, frame.lineno or 0, frame.line or "")
