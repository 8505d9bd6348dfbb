"""Turning the operators that a block ran into instructions on fixed buffers.

An operator with a rule below becomes a native call. Any other is called again through PyTorch.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat import dispatch
from attnfuse.hf.replay.memory import Places, Weight
from attnfuse.hf.replay.watch import CannotReplay
from attnfuse.kernels.cpu import linear, pointwise
from attnfuse.kernels.cpu.tape import NativeCall

Instruction = NativeCall | Callable[[], Any]

_UNPREDICTABLE = {
    torch.Tag.data_dependent_output: "reads a tensor's value",
    torch.Tag.dynamic_output_shape: "gives a shape that depends on data",
    torch.Tag.nondeterministic_seeded: "draws random numbers",
}
_HARMLESS_IN_PLACE = {"detach_", "squeeze_", "unsqueeze_", "t_", "transpose_"}


class _Products:
    """Linear layers that share their input."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.layers: list[tuple[Tensor, Tensor | None, Tensor]] = []  # weight, bias, result

    def call(self) -> NativeCall:
        tensors = [self.x, *(tensor for layer in self.layers for tensor in layer)]
        launch = linear.launch(self.x, [weight for weight, _, _ in self.layers])
        return NativeCall(len(tensors)).set(
            launch, *(0 if x is None else x.data_ptr() for x in tensors)
        )


class Translator:
    def __init__(self, places: Places) -> None:
        self.places = places
        self.constants: list[Tensor] = []  # that the instructions point at
        self._instructions: list[Instruction | _Products] = []
        self._products: dict[Any, _Products] = {}
        self._writes: Counter[int] = Counter()  # by storage

    def instructions(self) -> list[Instruction]:
        return [x.call() if isinstance(x, _Products) else x for x in self._instructions]

    def append(self, instruction: Instruction) -> None:
        self._instructions.append(instruction)

    def add(self, op: Any, args: Any, kwargs: Mapping[str, Any], result: Any) -> None:
        """The operator has just run on these real tensors."""
        name, places = dispatch.op_name(op), self.places
        given, results = _tensors([*args, *kwargs.values()]), _tensors([result])
        _require_predictable(op, name, given)
        if name == "lift_fresh":  # a tensor made of Python's numbers
            places.add_temporary(result)
            return self.copy(places.of(result), self.constant(result.clone()))
        if dispatch.mutates(op):
            written = [x for _, x, writes in dispatch.arguments(op, args, kwargs) if writes]
            if not all(map(places.is_temporary, _tensors(written))):
                raise CannotReplay(f"{name} writes to a tensor that outlives the block")
            if name in _HARMLESS_IN_PLACE:
                return None
            if torch.Tag.inplace_view in op.tags:
                raise CannotReplay(f"{name} moves a tensor")
            self._writes.update(dispatch.storage_id(places.of(x)) for x in _tensors(written))
        storages = set(map(dispatch.storage_id, given))
        fresh = [dispatch.storage_id(x) not in storages for x in results]
        if results and not any(fresh) and not dispatch.mutates(op):
            return None  # a view
        if name == "native_layer_norm":  # its other results stay unknown, so no use of them passes
            results, fresh = results[:1], fresh[:1]
        for tensor, is_fresh in zip(results, fresh):
            if is_fresh:
                places.add_temporary(tensor)
        args, outs = _mapped(places.of, args), [places.of(x) for x in results]
        kwargs = {key: _mapped(places.of, x) for key, x in kwargs.items()}
        rule = _RULES.get(name if name == "addmm_" else name.removesuffix("_"))
        if rule is None or "out" in kwargs or not rule(self, outs[0], *args, **kwargs):
            targets = [x if is_fresh else None for x, is_fresh in zip(outs, fresh)]
            kept = {key: _mapped(places.lasting, x) for key, x in kwargs.items()}
            self.append(functools.partial(_again, op, _mapped(places.lasting, args), kept, targets))
        return None

    def constant(self, x: Any) -> Tensor:
        self.constants.append(torch.tensor(x, dtype=torch.float32) if _is_number(x) else x)
        return self.constants[-1]

    def copy(self, out: Tensor, x: Tensor) -> None:
        if not self.pointwise("copy", out, x):
            kept = [out, self.places.lasting(x)]
            self.append(functools.partial(_again, Tensor.copy_, kept, {}, []))

    def pointwise(self, operator: str, out: Tensor, *given: Any, epsilon: float = 0.0) -> bool:
        if not all(isinstance(x, Tensor) or _is_number(x) for x in given):
            return False
        inputs = [x if isinstance(x, Tensor) else self.constant(x) for x in given]
        launch = pointwise.launch(operator, out, inputs, epsilon)
        if launch is not None:
            addresses = [x.data_ptr() for x in (out, *inputs)]
            self.append(NativeCall(len(addresses)).set(launch, *addresses))
        return launch is not None

    def product(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
        if not (x.is_contiguous() and out.is_contiguous() and linear.fits(x, [weight], [bias])):
            return False
        # It may run with an earlier one if nothing in between can have changed its operands.
        may_move = all(t is None or self.places.lasting(t) is not t for t in (weight, bias))
        key = x.data_ptr(), x.shape, x.dtype, self._writes[dispatch.storage_id(x)]
        group = self._products.get(key) if may_move and weight.stride(1) == 1 else None
        if group is None:
            self._instructions.append(group := _Products(x))
            if weight.stride(1) == 1:
                self._products[key] = group
        group.layers.append((weight, bias, out))
        return True


def _require_predictable(op: Any, name: str, given: list[Tensor]) -> None:
    if "::" in name and name != "attnfuse::linear":
        raise CannotReplay(f"{name} may have effects of its own")
    is_gather = name == "index" and all(x.dtype not in (torch.bool, torch.uint8) for x in given[1:])
    for tag in () if is_gather else op.tags:
        if tag in _UNPREDICTABLE:
            raise CannotReplay(f"{name} {_UNPREDICTABLE[tag]}")


def _again(op: Any, args: Any, kwargs: Any, targets: Sequence[Tensor | None]) -> None:
    result = op(*_resolved(args), **{key: _resolved(x) for key, x in kwargs.items()})
    for target, tensor in zip(targets, _tensors([result])):
        if target is not None:
            target.copy_(tensor)


def _resolved(x: Any) -> Any:
    if type(x) is list:
        return [_resolved(part) for part in x]
    return x() if type(x) is Weight else x


def _mapped(change: Callable[[Tensor], Any], x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [_mapped(change, part) for part in x]
    return change(x) if isinstance(x, Tensor) else x


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    flat = (part for x in values for part in (x if isinstance(x, list | tuple) else [x]))
    return [x for x in flat if isinstance(x, Tensor)]


def _is_number(x: Any) -> bool:
    return type(x) in (int, float)


# A rule takes the translator, the result and the operator's arguments. It adds nothing and returns
# False if it does not apply.
Rule = Callable[..., bool]


def _plain(operator: str, arity: int) -> Rule:
    def rule(to: Translator, out: Tensor, *args: Any, **options: Any) -> bool:
        return len(args) == arity and not options and to.pointwise(operator, out, *args)

    return rule


def _reduction(operator: str) -> Rule:
    def rule(
        to: Translator, out: Tensor, x: Tensor, dims: Any = None, *_: Any, **more: Any
    ) -> bool:
        if dims not in ([-1], [x.ndim - 1]) or not x.ndim or more:
            return False
        return to.pointwise(operator, out if out.ndim == x.ndim else out[..., None], x)

    return rule


def _cast(to: Translator, out: Tensor, x: Tensor, **_: Any) -> bool:
    return to.pointwise("copy", out, x)


def _power(to: Translator, out: Tensor, x: Any, exponent: Any) -> bool:
    operator = {2: "square", 3: "cube"}.get(exponent) if _is_number(exponent) else None
    return operator is not None and to.pointwise(operator, out, x)


def _gelu(to: Translator, out: Tensor, x: Tensor, approximate: str = "none") -> bool:
    return approximate == "tanh" and to.pointwise("gelu_tanh", out, x)


def _cat(to: Translator, out: Tensor, parts: list[Tensor], dim: int = 0) -> bool:
    first = 0
    for part in parts:
        if part.numel():
            to.copy(out.narrow(dim, first, part.shape[dim]), part)
            first += part.shape[dim]
    return True


def _stack(to: Translator, out: Tensor, parts: list[Tensor], dim: int = 0) -> bool:
    return _cat(to, out, [part.unsqueeze(dim) for part in parts], dim)


def _layer_norm(to: Translator, out: Tensor, x: Tensor, shape: list[int], *rest: Any) -> bool:
    weight, bias, epsilon = rest
    terms = 1.0 if weight is None else weight, 0.0 if bias is None else bias
    return len(shape) == 1 and to.pointwise("layer_norm", out, x, *terms, epsilon=epsilon)


def _addmm(to: Translator, out: Tensor, bias: Any, x: Tensor, weight: Tensor, **more: Any) -> bool:
    return not more and to.product(out, x, weight.t(), bias)


_RULES: dict[str, Rule] = {
    **{name: _plain(name, 2) for name in ("add", "sub", "mul", "div")},
    **{name: _plain(name, 1) for name in ("neg", "rsqrt", "tanh", "sigmoid", "silu", "relu")},
    **{name: _reduction(name) for name in ("sum", "mean")},
    "_to_copy": _cast,
    "clone": _cast,
    "copy": lambda to, out, _, x, *rest: to.pointwise("copy", out, x),
    "pow": _power,
    "gelu": _gelu,
    "cat": _cat,
    "stack": _stack,
    "native_layer_norm": _layer_norm,
    "mm": lambda to, out, x, weight, *rest: not rest and to.product(out, x, weight.t()),
    "addmm": _addmm,
    "attnfuse::linear": Translator.product,
}
