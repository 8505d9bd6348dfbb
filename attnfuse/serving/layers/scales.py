"""A layer's fp8 scales, from a checkpoint or from calibration.

`_k_scale` and its like are the scales in use. `k_scale` and its like are parameters for a
checkpoint to fill, until `settle_scales` removes them. All of them always hold real float32
numbers: few checkpoints name them, so nothing would refill one that `meta` or `to_empty` had
emptied, and a cast that rounded one would change the meaning of what the cache holds.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_NAMES = ("q_scale", "k_scale", "v_scale", "prob_scale")
_STAND_INS = (("k_scale", "v_scale"), ("v_scale", "k_scale"), ("q_scale", "k_scale"))
_UNSET = -1.0


def real_device() -> torch.device:
    """The default device, or the CPU while that is `meta`."""
    device = torch.get_default_device()
    return torch.device("cpu") if device.type == "meta" else device


class ScaledModule(nn.Module):
    q_range, k_range, v_range = 200.0, 200.0, 100.0
    _q_scale: Tensor
    _k_scale: Tensor
    _v_scale: Tensor
    _prob_scale: Tensor

    def __init__(self, shape: tuple[int, ...], from_checkpoint: bool, calibrate: bool) -> None:
        super().__init__()
        self.calculate_kv_scales = self._asked_to_calibrate = calibrate
        self._retired: dict[str, Any] = {}  # the settled parameters, for a later checkpoint
        with torch.inference_mode(False):
            for name in _NAMES:
                size = () if name == "prob_scale" else shape
                ones = torch.ones(size, dtype=torch.float32, device=real_device())
                self.register_buffer(f"_{name}", ones)
                if from_checkpoint:
                    self.register_parameter(name, nn.Parameter(ones * _UNSET, requires_grad=False))

    def scales(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._q_scale, self._k_scale, self._v_scale

    def settle_scales(self) -> None:
        self._take_checkpoint_scales()
        self._retire_parameters()

    def calc_kv_scales(self, query: Tensor, key: Tensor | None, value: Tensor | None) -> None:
        """Calibrate on these tokens. Zeros, NaN and infinity say nothing about a range."""
        found = []
        spans = self.q_range, self.k_range, self.v_range
        for scale, x, span in zip(self.scales(), (query, key, value), spans):
            if x is not None and x.shape[0] > 0:
                sizes = x.detach().abs().nan_to_num(0.0, 0.0).reshape(x.shape[0], scale.numel(), -1)
                found.append((scale, sizes.amax((0, 2)).float().view(scale.shape) / span))
        if any(fitting.any() for _, fitting in found):
            for scale, fitting in found:
                overwrite(scale, torch.where(fitting > 0, fitting, 1.0))
            self.calculate_kv_scales = False

    def _take_checkpoint_scales(self) -> None:
        """One of k's and v's stands for both. A scale that is not given stays as it is."""
        found = {name: getattr(self, name) for name in _NAMES if name in self._parameters}
        given = {name: x for name, x in found.items() if not x.is_meta and (x > 0).all()}
        for name, other in _STAND_INS:
            if name not in given and other in given:
                given[name] = given[other]
        for name, scale in given.items():
            device = getattr(self, f"_{name}").device
            setattr(self, f"_{name}", _own_copy(scale, 1.0, device))
        if "k_scale" in given:
            self.calculate_kv_scales = False

    def _retire_parameters(self) -> None:
        for name in _NAMES:
            if name in self._parameters:
                self._retired[name] = self._parameters.pop(name)

    def _own_scales(self) -> None:
        """Replace what came from outside, which may be shared, cast or made in inference mode."""
        for name in _NAMES:
            scale = getattr(self, f"_{name}")
            setattr(self, f"_{name}", _own_copy(scale, 1.0, scale.device))
            if (unsettled := self._parameters.get(name)) is not None:
                copy = _own_copy(unsettled, _UNSET, unsettled.device)
                self._parameters[name] = nn.Parameter(copy, requires_grad=False)

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *errors: Any
    ) -> None:
        """Settled or not, a layer takes the state of a layer that was settled or not."""
        was_settled = bool(self._retired)
        self._parameters.update(self._retired)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *errors)
        if metadata.get("assign_to_params_buffers"):
            self._own_scales()
        absent = [name for name in _NAMES if prefix + name not in state]
        is_saved_layer = f"{prefix}_k_scale" in state
        if is_saved_layer:
            for name in absent:
                if name in self._parameters:
                    overwrite(getattr(self, name), torch.tensor(_UNSET, device="cpu"))
            is_untouched = all((scale == 1).all() for scale in self.scales())
            wanted = self._asked_to_calibrate or self.calculate_kv_scales
            self.calculate_kv_scales = wanted and is_untouched
        if is_saved_layer or was_settled:
            excused = {prefix + name for name in absent}
            missing[:] = [key for key in missing if key not in excused]
        if len(absent) < len(_NAMES):
            self._take_checkpoint_scales()
        if was_settled:
            self._retire_parameters()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Behind `to`, `half` and `to_empty`. The scales follow a move, and keep their numbers."""
        fills = {id(getattr(self, f"_{name}")): 1.0 for name in _NAMES}
        fills |= {id(x): _UNSET for name, x in self._parameters.items() if name in _NAMES}

        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if id(tensor) not in fills or converted is tensor:
                return converted
            return _own_copy(tensor, fills.pop(id(tensor)), converted.device)

        return super()._apply(convert, recurse)


def overwrite(scale: Tensor, numbers: Tensor) -> None:
    with torch.inference_mode():  # the one mode in which any tensor may be written
        scale.copy_(numbers)


def _own_copy(scale: Tensor, fill: float, device: torch.device) -> Tensor:
    """`fill` takes the place of numbers that were lost on `meta`."""
    device = real_device() if device.type == "meta" else device
    with torch.inference_mode(False):
        if scale.is_meta:
            return torch.full(scale.shape, fill, dtype=torch.float32, device=device)
        return scale.detach().to(device, torch.float32, copy=True)
