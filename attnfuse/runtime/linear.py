"""Linear layers on a CPU, each on the product that a fixed table names. No weight is kept twice.

The products round differently, so a timing never chooses between them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse.compat import onednn
from attnfuse.kernels.cpu import isa
from attnfuse.kernels.cpu import linear as few_rows
from attnfuse.kernels.lowering import Unavailable
from attnfuse.runtime import call_cache, library, lowerings

_OneLayer = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# By vendor and instruction set: the multiplications from which on oneDNN was measured to take under
# 0.85 of MKL's time in float32.
_ONEDNN_WINS = {("AuthenticAMD", "avx512_bf16"): 2**21}
_WIDENED_AT_ONCE = 2**21  # elements of a weight


def apply_all(x: Tensor, weights: Sequence[Tensor], biases: few_rows.Biases) -> list[Tensor]:
    """`F.linear` of each layer."""
    key = [x.shape, x.stride(), x.dtype, x.is_cpu]
    for tensor in (*weights, *biases):
        key.append(
            tensor is not None and (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu)
        )
    entry = call_cache.entry("linear", *key)
    if entry.prepared is None:
        entry.prepared = prepare(x, weights, biases)
    return entry.prepared(x, weights, biases)


def apply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return apply_all(x, (weight,), (bias,))[0]


def differs_from_stock(dtype: torch.dtype, rows: int) -> bool:
    """Whether any layer may get another product than `F.linear`."""
    if rows <= few_rows.most_rows(dtype):
        return True
    return onednn_from() < math.inf if dtype == torch.float32 else not _has_product(dtype)


def prepare(x: Tensor, weights: Sequence[Tensor], biases: few_rows.Biases) -> few_rows.Product:
    """The product for tensors of these shapes, strides and dtypes."""
    if len(weights) != len(biases):
        raise ValueError(f"attnfuse: there are {len(weights)} weights and {len(biases)} biases")
    if few_rows.fits(x, weights, biases) and lowerings.forced() != "reference":
        try:
            return few_rows.product(x, weights)
        except Unavailable as error:
            lowerings.warn_once(f"linear layers run on PyTorch's product, because {error}")
    chosen = [_pytorchs_best(x, *layer) for layer in zip(weights, biases)]
    return lambda x, *layers: [run(x, *layer) for run, *layer in zip(chosen, *layers)]


def _pytorchs_best(x: Tensor, weight: Tensor, bias: Tensor | None) -> _OneLayer:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    is_usual = all(t.is_cpu and t.dtype == x.dtype for t in tensors) and weight.ndim == 2
    if not is_usual or (bias is not None and bias.shape != weight.shape[:1]) or not weight.numel():
        return _plain
    if x.dtype in (torch.bfloat16, torch.float16):
        return _plain if _has_product(x.dtype) else _in_float32
    work = math.prod(x.shape[:-1]) * weight.numel()
    is_dense = all(tensor.is_contiguous() for tensor in tensors[1:]) and x.ndim > 1
    return _on_onednn if x.dtype == torch.float32 and is_dense and work >= onednn_from() else _plain


def _has_product(dtype: torch.dtype) -> bool:
    """Whether the CPU has instructions that multiply this half precision."""
    return onednn.multiplies(dtype) and not isa.emulates_bf16()


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias).contiguous()


def _on_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.backends.mkldnn.enabled or torch.are_deterministic_algorithms_enabled():
        return _plain(x, weight, bias)
    return onednn.onednn_linear(x.contiguous(), weight, bias)


def _in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With no instructions for half precision, PyTorch's own product is many times slower."""
    wide, result = x.float(), x.new_empty((*x.shape[:-1], len(weight)))
    step = max(_WIDENED_AT_ONCE // weight.shape[1], 256)
    with torch.autocast("cpu", enabled=False):
        for part in (slice(first, first + step) for first in range(0, len(weight), step)):
            added = None if bias is None else bias[part].float()
            result[..., part] = F.linear(wide, weight[part].float(), added)
    return result


@functools.cache
def onednn_from() -> float:
    """This CPU's entry of the table."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()):
        return math.inf
    try:
        words = Path("/proc/cpuinfo").read_text().split()
        vendor = words[words.index("vendor_id") + 2]  # after the colon
    except (OSError, ValueError):
        return math.inf
    return _ONEDNN_WINS.get((vendor, isa.supported()[0]), math.inf)


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


linear = library.define("linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor", apply, _fake)
linears = library.define(
    "linears(Tensor input, Tensor[] weights, Tensor?[] biases) -> Tensor[]",
    apply_all,
    lambda x, weights, biases: [_fake(x, weight) for weight in weights],
)
