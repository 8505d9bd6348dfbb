"""The fixed buffers on which a recorded block runs."""

import ctypes
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from attnfuse.compat import dispatch
from attnfuse.hf.replay.watch import CannotReplay, Watch

_MOST_BYTES = 2**28  # of one block's temporaries, which are kept between calls

Scratch = dict[tuple[int, int], UntypedStorage]  # by order of allocation, and size


class Port:
    """A tensor that a block takes or returns. A mask has no buffer, since its length changes."""

    def __init__(self, like: Tensor | None) -> None:
        self.buffer = self.layout = None
        if like is not None:
            self.buffer = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
            self.layout = _layout(like)

    def fits(self, x: Any) -> bool:
        is_plain = type(x) is Tensor and x.is_cpu and not (x.is_neg() or x.is_conj())
        return is_plain and (self.layout is None or self.layout == _layout(x))


class Source:
    """The tensor that a port stands for in this step, and the bytes that it then held."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.stride = tensor, tensor.shape, tensor.stride()
        self.bytes = ctypes.string_at(tensor.data_ptr(), _span(tensor))

    def is_still(self, x: Any) -> bool:
        """Bytes are compared, since a version misses `.data` and inference mode."""
        return (
            x is self.tensor
            and x.shape == self.shape
            and x.stride() == self.stride
            and ctypes.string_at(x.data_ptr(), len(self.bytes)) == self.bytes
        )

    def copy_to(self, port: Port) -> None:
        if port.buffer is not None:
            ctypes.memmove(port.buffer.data_ptr(), self.bytes, len(self.bytes))


class Weight:
    """A view of one of the model's tensors, which does not keep that tensor alive."""

    def __init__(self, owner: Tensor, view: Tensor) -> None:
        self._owner = weakref.ref(owner)
        self._view = view.dtype, view.storage_offset(), view.shape, view.stride()

    def __call__(self) -> Tensor:
        owner: Any = self._owner()
        return _view_of(owner.untyped_storage(), *self._view)


class Places:
    """Where each tensor of the run that is being recorded will lie in a replay."""

    def __init__(self, scratch: Scratch, watch: Watch) -> None:
        self._scratch, self._watch, self._bytes = scratch, watch, 0
        self._regions: dict[int, tuple[UntypedStorage, int]] = {}  # with the first byte's offset
        self._temporaries: dict[int, Tensor] = {}  # held, so that no storage's id is used twice

    def add_input(self, tensor: Tensor, port: Port) -> None:
        key, first = dispatch.storage_id(tensor), tensor.storage_offset() * tensor.itemsize
        if key in self._regions or key in self._watch.tensors:
            raise CannotReplay("an argument shares its memory with another tensor")
        assert port.buffer is not None
        self._regions[key] = port.buffer.untyped_storage(), int(first)

    def add_temporary(self, tensor: Tensor) -> None:
        key, size = dispatch.storage_id(tensor), tensor.untyped_storage().nbytes()
        if key not in self._regions:
            self._bytes += size
            if self._bytes > _MOST_BYTES:
                raise CannotReplay("its temporaries are too large to keep")
            slot = len(self._temporaries), size
            if slot not in self._scratch:
                self._scratch[slot] = UntypedStorage(size)
            self._regions[key], self._temporaries[key] = (self._scratch[slot], 0), tensor

    def is_temporary(self, tensor: Tensor) -> bool:
        return dispatch.storage_id(tensor) in self._temporaries

    def of(self, tensor: Tensor) -> Tensor:
        """A weight stays where it is."""
        key = dispatch.storage_id(tensor)
        if not tensor.is_cpu or tensor.is_neg() or tensor.is_conj():
            raise CannotReplay("it uses a tensor that is not plain CPU memory")
        if key not in self._regions:
            if key not in self._watch.tensors:
                raise CannotReplay("it uses a tensor whose origin is unknown")
            return tensor
        storage, first = self._regions[key]
        offset = int(tensor.storage_offset()) * tensor.itemsize - first
        if offset % tensor.itemsize or not 0 <= offset <= storage.nbytes() - _span(tensor):
            raise CannotReplay("it reads beyond a tensor that it was given")
        return _view_of(
            storage, tensor.dtype, offset // tensor.itemsize, tensor.shape, tensor.stride()
        )

    def lasting(self, place: Tensor) -> Tensor | Weight:
        """What may be stored of a result of `of`."""
        owner = self._watch.tensors.get(dispatch.storage_id(place))
        return place if owner is None else Weight(owner, place)


def _view_of(storage: UntypedStorage, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype).set_(storage, *layout)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, x.shape, [step for size, step in zip(x.shape, x.stride()) if size > 1]


def _span(x: Tensor) -> int:
    """The bytes from its first element to its last."""
    if x.is_contiguous():
        return x.nbytes
    return x.itemsize * (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride())))
