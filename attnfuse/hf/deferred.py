"""Steps that take their place in autograd's graph before they are computed.

A graph cannot be rewired, and the caller may derive tensors from a loss before it reads the logits.
So the path through the logits is there from the start, and carries no gradient until it is filled.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from attnfuse.compat import autograd

Edges = list[GradientEdge]  # a result's, then those of the inputs that train


class PendingStep:
    """Until `fill`, `result` has only a shape, or else the value and gradient of `shortcut`."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        source: "PendingStep | Sequence[Tensor]",
        like: Tensor,
        shortcut: Tensor | None = None,
    ) -> None:
        inputs = [source.result] if isinstance(source, PendingStep) else list(source)
        earlier = source.call.upstream if isinstance(source, PendingStep) else []
        self.call: _PendingCall = _PendingCall(function, inputs, [*earlier, *inputs])
        self.has_value = shortcut is not None
        # The node learns of the call only when it is filled, so a loss keeps no weights alive.
        self._filled: list[_PendingCall] = []
        spec = like.shape, like.dtype
        self.result: Tensor = _Node.apply(self._filled, spec, shortcut, *inputs)

    def fill(self) -> None:
        value, self.call.edges = self.call.run()
        self.call.versions = [*map(autograd.version, self.call.upstream)]
        if not self.has_value:
            self.result.data = value.detach()
        self._filled[:] = [self.call]


class _PendingCall:
    edges: Edges
    versions: list[int | None]

    def __init__(
        self, function: Callable[..., Tensor], inputs: list[Tensor], upstream: list[Tensor]
    ) -> None:
        self.function, self.inputs, self.upstream = function, inputs, upstream

    def run(self) -> tuple[Tensor, Edges]:
        # Gradients are taken at aliases, so that a hook on an input runs only once.
        aliases = [x.view_as(x) for x in self.inputs]
        value = self.function(*aliases)
        return value, [get_gradient_edge(x) for x in (value, *aliases) if x.requires_grad]

    def gradients(self, gradient: Tensor) -> Sequence[Tensor]:
        edges, records = self.edges, torch.is_grad_enabled()
        if records and self.versions == [*map(autograd.version, self.upstream)]:
            # A second derivative frees the graph that it passes through, so it gets its own.
            with torch.autocast(gradient.device.type, enabled=False):
                edges = self.run()[1]
        return torch.autograd.grad(
            edges[:1], edges[1:], [gradient], retain_graph=True, create_graph=records
        )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, filled: Any, spec: Any, shortcut: Any, *inputs: Tensor) -> Tensor:
        ctx.filled = filled
        ctx.set_materialize_grads(False)
        if shortcut is not None:
            return shortcut.clone()
        shape, dtype = spec
        return inputs[0].new_empty_strided(shape, [0] * len(shape), dtype=dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        needs = ctx.needs_input_grad[3:]
        if gradient is None or not ctx.filled:
            return None, None, gradient, *[None] * len(needs)
        found = iter(ctx.filled[0].gradients(gradient))
        return None, None, None, *(next(found) if is_needed else None for is_needed in needs)
