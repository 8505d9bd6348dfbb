"""The kernels of `ragged_attention` and `write_slots`, reached by one look-up.

Between two layers the weights push the interpreter out of the CPU's caches. The ops' own checks
then take several times as long as a short decode's kernel, so here they run once for each layout.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attnfuse.compat import vllm
from attnfuse.ir import text
from attnfuse.kernels.geometry import bind
from attnfuse.runtime import launch, lowerings
from attnfuse.runtime.memo import Memo
from attnfuse.serving.checks import expect, invalid
from attnfuse.serving.ops import ragged, writes
from attnfuse.serving.ops.calls import Settings, Tensors

_NAMES = "kv_cache,key,k_scale kv_cache,value,v_scale"
_kernels = Memo()


def write(
    caches: list[Tensor], sources: list[Tensor], scales: list[Tensor], slots: Tensor, dtype: str
) -> None:
    if vllm.is_watched():
        writes.write_slots(caches, sources, scales, slots, dtype, _NAMES)
        return
    operands = [*caches, *sources, *scales, slots]
    key = (dtype, *[(t.shape, t.stride(), t.dtype, t.device) for t in operands])
    kernel = _kernels.get(key)
    if kernel is None:
        writes.check(caches, sources, scales, slots, dtype, _NAMES)
        program = writes.program_for(caches, sources, scales, slots)
        kernel = _kernels.keep(key, _kernel(program, operands, (len(slots), len(caches[0]))))
    kernel(operands)


def attend(out: Tensor, tensors: Tensors, max_q: int, max_k: int, settings: Settings) -> None:
    """Rows of `out` that belong to no sequence may be left as they were."""
    if vllm.is_watched():
        out.copy_(ragged.attend(tensors, max_q, max_k, settings))
        return
    operands = list(tensors.values())
    max_k = 1 << max_k.bit_length()  # or each step would have a key of its own
    layouts = [(t.shape, t.stride(), t.dtype, t.device) for t in (out, *operands)]
    key = (settings, max_q, max_k, *tensors, *layouts)
    kernel = _kernels.get(key)
    if kernel is None:
        program, sizes = ragged.prepare(tensors, max_q, max_k, settings)
        query, size = tensors["q"], tensors["v"].shape[-1]
        expect("output", out, (*query.shape[:2], size), (settings.dtype,), query.device)
        if not out.is_contiguous():
            raise invalid("output", "must be contiguous")
        kernel = _kernels.keep(key, _kernel(program, operands, sizes))
    kernel(operands, None, out, None)


def _kernel(source: str, operands: Sequence[Tensor], ints: Sequence[int]) -> Any:
    program = text.loads(source)
    return launch.prepare(program, bind(program, operands, ints), lowerings.forced()).kernel
