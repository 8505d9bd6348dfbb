"""Dynamo's graph to a Trace, by running each node once more on fake tensors.

The trace is only for matching. Compiling it would lose hooks, `no_grad` regions and
`autograd.Function`s, so rewrites are spliced into Dynamo's own graph instead.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnfuse.compat import autograd, dispatch, dynamo, symints, transforms
from attnfuse.compat.autograd import in_forward_mode
from attnfuse.passes.capture import flex
from attnfuse.passes.capture.decompositions import METHODS
from attnfuse.passes.capture.record import Recorder
from attnfuse.passes.capture.trace import (
    OPAQUE,
    AtenOp,
    Storage,
    Trace,
    Value,
    map_tree,
    memory_order,
    values_in,
)
from attnfuse.passes.reasons import Reason

_GRADIENT_EDITS = ("register_hook", "requires_grad_", "detach_")
_METADATA = {"size", "stride", "dim", "numel", "storage_offset", "is_contiguous", "getattr", "len"}


class _Mismatch(Exception):
    """The trace did not reproduce what Dynamo saw."""


def capture(module: fx.GraphModule) -> Trace | None:
    """None if the graph holds no tensor to trace."""
    examples = dispatch.tree_leaves([n.meta.get("example_value") for n in module.graph.nodes])
    fakes = [t for t in examples if isinstance(t, Tensor) and dispatch.is_plain_fake(t)]
    if not dispatch.tensors_in(examples):
        return None
    fake_mode = dynamo.fake_mode_of(fakes)
    inside = transforms.open_transforms(module.graph)
    entered = any(autograd.enters_forward_mode(n) for n in module.graph.nodes if n not in inside)
    has_tangents = in_forward_mode() or entered
    trace, grad_enabled = (
        Trace(module, fake_mode, has_tangents=has_tangents),
        torch.is_grad_enabled(),
    )
    # The math backend spells SDPA in products and a softmax, which the general rules then read.
    with dispatch.fake_execution(fake_mode), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        trace.transforms.update(_readable(inside))
        trace.has_tangents |= any("jvp" in inside[n] for n in inside.keys() - trace.transforms)
        return _Interpreter(trace, grad_enabled).run()


def _readable(inside: dict[fx.Node, list[str]]) -> dict[Any, list[str]]:
    """The ops have a rule for each transform, so code inside one is read as if it were plain, and
    as if everything were learnt. `no_grad` would not fit that, as it does not stop a tangent."""
    is_odd = any(
        (
            node.target in (dynamo.SET_GRAD_ENABLED, dynamo.ENTER_INFERENCE_MODE)
            and stack[-1] != "grad"
        )
        or (
            node.target is dynamo.SET_GRAD_ENABLED
            and not (node.args[0] or _closes_a_transform(node))
        )
        or dispatch.is_higher_order(node.target)
        or len(stack) - stack.count("vmap") > 1
        for node, stack in inside.items()
    )
    return {} if is_odd or transforms.is_active() else inside


def _closes_a_transform(node: fx.Node) -> bool:
    """Whether no operator of the user's follows it within its transform."""
    later = node.next
    while later.op != "output" and "decrement_nesting" not in str(later.target):
        if dispatch.tensors_in(dynamo.example(later)) and not transforms.wraps(later):
            return False
        later = later.next
    return True


def reads_only_metadata(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", node.target)
    example = node.meta.get("example_value")
    is_query = isinstance(name, str) and (name in _METADATA or name.startswith("sym_"))
    return (is_query or node.target is operator.getitem) and not dispatch.tensors_in(example)


class _Interpreter:
    def __init__(self, trace: Trace, grad_enabled: bool, all_learnt: bool = False) -> None:
        self.trace, self.grad_enabled = trace, grad_enabled
        self.all_learnt = all_learnt  # any input may need a gradient, whatever its example says
        self.actual: dict[fx.Node, Any] = {}
        self.storages, self.stale = trace.storages, _with_stale_examples(trace.module.graph)
        self.wrapped: dict[Storage, Value] = {}  # what a tensor subclass may alias
        self.outer_grad_modes: list[bool] = []

    def run(self) -> Trace:
        for node in self.trace.module.graph.nodes:
            if any(map(torch.is_autocast_enabled, dispatch.AUTOCAST_DEVICES)):
                self.trace.under_autocast.add(node)
            self.actual[node] = actual = self._evaluate(node, node.meta.get("example_value"))
            self.trace.results[node] = result = map_tree(actual, Tensor, self._value)
            if isinstance(result, Value):
                result.node = result.node or node
                example = node.meta.get("example_value")
                if isinstance(example, Tensor) and dispatch.is_plain_fake(example):
                    self.storages.setdefault(dispatch.storage_id(example), result.storage)
                    # What an untraced op made may have been detached since, with its example.
                    was_learnt = self.grad_enabled and node.target == "detach_"
                    result.storage.requires_grad |= example.requires_grad or was_learnt
        return self.trace

    def _value(self, tensor: Tensor) -> Value | Tensor:
        return self.trace.values.get(id(tensor), tensor)

    def _evaluate(self, node: fx.Node, example: Any) -> Any:
        if node.op == "get_attr" and any(map(flex.is_call, node.users)) and example is None:
            return operator.attrgetter(str(node.target))(self.trace.module)
        if node.op in ("placeholder", "get_attr"):
            return map_tree(example, Tensor, lambda tensor: self._adopt(tensor, None))
        args: Any
        kwargs: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.actual.__getitem__)
        if node.target in dynamo.AUTOCAST_SWITCHES:
            return node.target(*args, **kwargs)  # type: ignore[operator]
        if node.target is dynamo.SET_GRAD_ENABLED:
            self.grad_enabled = bool(args[0])
        elif node.target is dynamo.ENTER_INFERENCE_MODE:
            self.outer_grad_modes.append(self.grad_enabled)
            self.grad_enabled = not args[0]
        elif node.target is dynamo.EXIT_INFERENCE_MODE and self.outer_grad_modes:
            self.grad_enabled = self.outer_grad_modes.pop()
        if node.target is operator.getitem and isinstance(args[0], tuple | list):
            return args[0][args[1]] if dispatch.tensors_in(args[0]) else example
        tensors, results = dispatch.tensors_in((args, kwargs)), dispatch.tensors_in(example)
        if reads_only_metadata(node) or not (tensors or results or node.op == "output"):
            return example
        is_write = node.target is operator.setitem or dispatch.is_operator(node.target)
        plain = all(map(dispatch.is_plain_fake, tensors + results))
        is_call = node.op in ("call_function", "call_method")
        if node in self.trace.transforms:
            plain = all(dispatch.is_plain_fake(transforms.unwrapped(x)) for x in tensors + results)
            # PyTorch's own attention stays fused under the other transforms.
            is_fused = "attention" in str(node.target) and "jvp" not in self.trace.transforms[node]
            is_call &= not (transforms.wraps(node) or is_fused)
        if (
            is_call
            and plain
            and (results or is_write)
            and node not in self.stale
            and (flex.is_call(node) or not dispatch.is_higher_order(node.target))
        ):
            try:
                return self._traced(node, args, kwargs, example)
            except Exception:  # whatever cannot be replayed is still safe to leave alone
                pass
        return self._opaque(node, tensors, example, plain)

    def _traced(self, node: fx.Node, args: Any, kwargs: Any, example: Any) -> Any:
        if getattr(node.target, "__name__", node.target) in _GRADIENT_EDITS:
            raise _Mismatch
        recorder = Recorder(self.trace, node, self.grad_enabled or node in self.trace.transforms)
        with recorder:
            if flex.is_call(node):
                out, *stats = flex.spelled(example[0].dtype, *args, **kwargs)
                stats = [x.to(like.dtype) for x, like in zip(stats, example[1:])]
                result: Any = self._with_strides(out, example[0], node), *stats
            elif node.target in METHODS:
                result = METHODS[node.target](*args, **kwargs)
            elif isinstance(node.target, str):
                result = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                result = node.target(*args, **kwargs)
            if isinstance(result, Tensor) and isinstance(example, Tensor):
                result = self._with_strides(result, example, node)
        ours, theirs = dispatch.tensors_in(result), dispatch.tensors_in(example)
        if len(ours) < len(theirs):  # a tangent is missing
            raise _Mismatch
        for got, want in zip(ours, theirs):
            if got.dtype != want.dtype or not _same_sizes(got.shape, want.shape):
                raise _Mismatch
        last = recorder.ops[-1] if recorder.ops else None
        if last is not None and last.name == "view" and _ends_in_a_matmul(node):
            last.name, last.target = "_unsafe_view", dispatch.untracked_view
        for op in recorder.ops:
            self.trace.append(op)
        map_tree(result, Tensor, recorder.value)
        return result

    def _with_strides(self, result: Tensor, example: Tensor, node: fx.Node) -> Tensor:
        """SDPA's kernels lay their result out differently from its math backend."""
        pairs = [
            p for p, n in zip(zip(result.stride(), example.stride()), result.shape) if str(n) != "1"
        ]
        maker = self.trace.values[id(result)].root.op
        if _same_sizes(*zip(*pairs)) if pairs else True:
            return result
        if maker is None or maker.owner is not node:
            return result
        order = memory_order(example.stride())
        result = result.permute(order).contiguous()
        return result.permute([order.index(d) for d in sorted(order)]).clone()  # and it is no view

    def _opaque(self, node: fx.Node, tensors: list[Tensor], example: Any, plain: bool) -> Any:
        """Assume the worst: it reads, keeps and writes everything it is given."""
        inputs = values_in([self._value(tensor) for tensor in tensors])
        op = AtenOp(OPAQUE, node.target, tuple(inputs), {}, node, self.grad_enabled)
        if node in self.stale:
            op.why_opaque = Reason.RESHAPED
        result = map_tree(example, Tensor, lambda tensor: self._adopt(tensor, op))
        if (
            node.op != "output"
            and node.target not in ("item", "tolist")
            and not transforms.wraps(node)
        ):
            op.written = list(inputs)
        for value in inputs:
            value.storage.escapes = True
        if not plain and node.op != "output":
            self.wrapped |= {value.storage: value for value in inputs + op.outputs}
            name = getattr(node.target, "__name__", str(node.target))
            augmented = name.startswith("i") and hasattr(operator, f"__{name}__")
            if name.endswith("_") or name == "setitem" or augmented:
                op.written += self.wrapped.values()
        self.trace.append(op)
        for argument in node.all_input_nodes:
            if argument.op == "get_attr":
                body = operator.attrgetter(str(argument.target))(self.trace.module)
                known = (trace.module for trace in self.trace.bodies)
                if isinstance(body, fx.GraphModule) and body not in known:
                    self._capture_body(body, op)
        return result

    def _capture_body(self, body: fx.GraphModule, op: AtenOp) -> None:
        """Only a checkpoint's body runs on the very tensors that its examples stand for. In a
        loop, a carry that needs no gradient at the first turn may need one at the second."""
        trace = Trace(body, self.trace.fake_mode, has_tangents=self.trace.has_tangents)
        trace.is_replayed = op.describe() == "tag_activation_checkpoint"
        learns = any(value.storage.requires_grad for value in op.inputs)
        grad_enabled = self.grad_enabled and op.describe() != "autograd_function_apply"
        all_learnt = self.all_learnt or (learns and not trace.is_replayed)
        self.trace.bodies.append(_Interpreter(trace, grad_enabled, all_learnt).run())

    def _adopt(self, example: Tensor, op: AtenOp | None) -> Tensor:
        """A tensor that comes from outside the trace."""
        is_inside = op is not None and op.owner in self.trace.transforms
        wrapper = example if is_inside and transforms.is_wrapped(example) else None
        example = example if wrapper is None else transforms.unwrapped(wrapper)
        if not dispatch.is_plain_fake(example):
            return example
        storage = self.storages.setdefault(
            dispatch.storage_id(example), Storage(is_input=op is None)
        )
        storage.escapes = True
        assumed = (self.all_learnt or wrapper is not None) and example.is_floating_point()
        storage.requires_grad |= example.requires_grad or assumed
        tensor = example.detach() if wrapper is None else _like(wrapper, example)
        self.trace.values[id(tensor)] = value = Value(tensor, storage, op)
        if op is not None:
            op.outputs.append(value)
        return tensor


def _like(wrapper: Tensor, plain: Tensor) -> Tensor:
    """A plain tensor with the shape that the code sees: under `vmap`, that of one sample."""
    if wrapper.ndim == plain.ndim:
        return plain.detach()
    return plain.new_empty_strided(wrapper.shape, wrapper.stride())


def _ends_in_a_matmul(node: fx.Node) -> bool:
    """Whose result is a view on fake tensors, but not on real ones."""
    name = getattr(node.target, "__name__", str(node.target))
    has_bias = len(node.all_input_nodes) > 2
    is_attention = "scaled_dot_product_attention" in name
    return "matmul" in name or is_attention or (name == "linear" and not has_bias)


def _with_stale_examples(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that make or use a tensor whose shape is then changed in place, as by
    `unsqueeze_`. Its one example has only the last shape."""
    changed: set[int] = set()
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        name = getattr(node.target, "__name__", node.target)
        is_call = node.op.startswith("call") and name not in _GRADIENT_EDITS
        if is_call and dispatch.changes_view_in_place(node.target):
            changed.add(id(node.all_input_nodes[0].meta.get("example_value")))
        examples = [n.meta.get("example_value") for n in (node, *node.all_input_nodes)]
        if changed and not changed.isdisjoint(map(id, dispatch.tensors_in(examples))):
            found.add(node)
    return found


def _same_sizes(ours: Any, theirs: Any) -> bool:
    return list(map(symints.example_or_symbol, ours)) == list(
        map(symints.example_or_symbol, theirs)
    )
