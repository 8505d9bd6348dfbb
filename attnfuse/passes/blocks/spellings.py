"""Operators that depend on an element's position, spelled with ranges that a block can slice."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir.primitives import Op
from attnfuse.passes.capture.trace import AtenOp, Value
from attnfuse.passes.recognise.statistics import is_a_pick

_Noise = Callable[[Tensor], Tensor]  # uniform numbers of a tensor's shape


def _distance(rows: Any, columns: Any, device: torch.device) -> Tensor:
    return torch.arange(columns, device=device) - torch.arange(rows, device=device)[:, None]


def _triangle(hides: Callable[..., Tensor], fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, diagonal=0: fill(
        x, hides(_distance(x.size(-2), x.size(-1), x.device), diagonal), 0
    )


def _eye(*sizes: Any, **options: Any) -> Tensor:
    distance = _distance(sizes[0], sizes[-1], options.get("device") or torch.device("cpu"))
    return (distance == 0).to(options.get("dtype") or torch.get_default_dtype())


def _picked(x: Tensor, dim: int, index: Tensor, keepdim: bool = False) -> Tensor:
    """One element along `dim`, as a sum. That suits blocks of either rows or keys, and its backward
    needs no tensor of zeros. `index` has size one along `dim`, and is within range."""
    shape = [-1 if n == dim % x.ndim else 1 for n in range(x.ndim)]
    positions = torch.arange(x.shape[dim], device=x.device).view(shape)
    return x.masked_fill(positions != index, 0).sum(dim, keepdim, dtype=x.dtype)


def _gather(x: Tensor, dim: int, index: Tensor, **unused: Any) -> Tensor:
    checked = torch.ops.attnfuse.checked_index(index, x.shape[dim], "")
    return _picked(x, dim, checked, keepdim=True)


def _index(x: Tensor, indices: list[Tensor]) -> Tensor:
    columns = torch.where(indices[1] < 0, indices[1] + x.shape[1], indices[1])
    return _picked(x, 1, torch.ops.attnfuse.checked_index(columns, x.shape[1], "")[:, None])


def _diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    rows = torch.arange(x.shape[first], device=x.device)[:, None]
    return _picked(x.movedim((first, second), (-2, -1)), -1, rows)


def _is_a_square(op: AtenOp) -> bool:
    sizes, named = op.args[0].sizes, op.named
    return named["offset"] == 0 and str(sizes[named["dim1"]]) == str(sizes[named["dim2"]])


def _names_each_row(op: AtenOp) -> bool:
    """As in `x[torch.arange(len(x)), labels]`."""
    x, indices = op.args
    if len(x.sizes) != 2 or len(indices) != 2 or None in indices:
        return False
    rows, maker = indices[0], indices[0].op
    is_range = maker is not None and maker.name == "arange" and not rows.storage.writes
    is_range = is_range and maker.named.get("start", 0) == 0 and maker.named.get("step", 1) == 1
    return is_range and all(str(index.sizes) == str(x.sizes[:1]) for index in indices)


_PLAIN: dict[str, Callable[..., Any]] = {
    "tril": _triangle(torch.gt, Tensor.masked_fill),
    "triu": _triangle(torch.lt, Tensor.masked_fill),
    "tril_": _triangle(torch.gt, Tensor.masked_fill_),
    "triu_": _triangle(torch.lt, Tensor.masked_fill_),
    "eye": _eye,
}
_IF: dict[str, tuple[Callable[[AtenOp], bool], Callable[..., Any]]] = {
    "diagonal": (_is_a_square, _diagonal),
    "index": (_names_each_row, _index),
    "gather": (is_a_pick, _gather),
}


def _dropout(noise: _Noise, x: Tensor, rate: float, train: bool | None) -> tuple[Tensor, Tensor]:
    rate = 0.0 if train is False else rate
    kept = noise(x) >= rate
    return x * kept * (0.0 if rate == 1 else 1 / (1 - rate)), kept


def _below_one(noise: Tensor, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    return noise.to(dtype).clamp(max=1 - torch.finfo(dtype).eps / 2)


_RANDOM: dict[str, Callable[..., Any]] = {
    "native_dropout": _dropout,
    "bernoulli_": lambda noise, x, p=0.5: x.copy_(noise(x) < p),
    "bernoulli": lambda noise, x, p=None: (noise(x) < (x if p is None else p)).to(x.dtype),
    "rand": lambda noise, size, **given: _below_one(
        noise(torch.empty(size, device=given.get("device"))), given.get("dtype")
    ),
    "rand_like": lambda noise, x, **given: _below_one(noise(x), given.get("dtype") or x.dtype),
    "uniform_": lambda noise, x, a=0.0, b=1.0: x.copy_(_below_one(noise(x), x.dtype) * (b - a) + a),
    "exponential_": lambda noise, x, rate=1.0: x.copy_(
        (-noise(x)).log1p().clamp(max=-(2**-25)) / -rate
    ),
}


def is_random(op: AtenOp) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op.target, "tags", ())


def spelling(op: AtenOp, seed: Callable[[], Value]) -> Callable[..., Any] | None:
    """What to call in the place of `op`, or None if there is no way."""
    if is_random(op):
        if op.name not in _RANDOM or op.named.get("generator") is not None:
            return None
        return lambda *args, **kwargs: _RANDOM[op.name](_noise(seed().fake), *args, **kwargs)
    fits, other = _IF.get(op.name, (None, None))
    return other if fits and fits(op) else _PLAIN.get(op.name, op.target)


def _noise(seed: Tensor) -> _Noise:
    """A hash of each element's position, so backward and every later pass get the same numbers."""

    def like(x: Tensor) -> Tensor:
        *outer, columns = x.shape
        rows = torch.arange(x.numel() // columns, device=x.device).view(*outer, 1)
        return Op.RANDOM.reference(seed, rows, torch.arange(columns, device=x.device))

    return like
