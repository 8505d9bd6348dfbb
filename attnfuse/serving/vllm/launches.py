"""The prepared calls of `ragged_attention` and `write_slots`, without the ops around them.

Between two layers the weights push the interpreter out of the CPU's caches. An op's dispatch then
takes several times as long as a short decode's kernel.
"""

from torch import Tensor

from attnfuse.compat import vllm
from attnfuse.serving.checks import expect, invalid
from attnfuse.serving.ops import ragged, writes
from attnfuse.serving.ops.calls import Settings, Tensors

_NAMES = "kv_cache,key,k_scale kv_cache,value,v_scale"


def write(
    caches: list[Tensor],
    sources: list[Tensor],
    scales: list[Tensor],
    slots: Tensor,
    dtype: str,
    kernel: str | None,
) -> None:
    if vllm.is_watched():
        writes.write_slots(caches, sources, scales, slots, dtype, _NAMES)
        return
    operands = [*caches, *sources, *scales, slots]
    writes.prepared(operands, len(caches), dtype, _NAMES, kernel).kernel(operands)


def attend(
    out: Tensor, tensors: Tensors, max_q: int, max_k: int, settings: Settings, kernel: str | None
) -> None:
    """Rows of `out` that belong to no sequence may be left as they were."""
    if vllm.is_watched():
        out.copy_(ragged.attend(tensors, max_q, max_k, settings))
        return
    call = ragged.prepared(tensors, max_q, max_k, settings, False, kernel)
    device = call.geometry.device
    if out.shape != call.shape or out.dtype != settings.dtype or out.device != device:
        expect("output", out, call.shape, (settings.dtype,), device)
    if not out.is_contiguous():
        raise invalid("output", "must be contiguous")
    call.kernel(list(tensors.values()), None, out, None)
