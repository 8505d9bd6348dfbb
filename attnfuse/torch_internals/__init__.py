"""Every private PyTorch API that attnfuse uses, so that an upgrade has one place to check."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from traceback import FrameSummary
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import RestartAnalysis
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

DispatchMode = TorchDispatchMode
OpOverload = torch._ops.OpOverload
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only

storage_id: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
real_tensors = _disable_current_modes
untracked_view = torch.ops.aten._unsafe_view.default
assert_on_device = torch._assert_async
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@contextmanager
def autograd_inside_an_op() -> Iterator[None]:
    """An op's implementation runs below autograd; this switches it back on."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield


def writing_to(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """Compiled code runs outside the `inference_mode` of the function that it came from."""
    return torch.inference_mode() if tensor.is_inference() else nullcontext()


# Reading Dynamo's graph

RESTARTS = (RestartAnalysis,)  # requests to Dynamo, which no handler may swallow
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_INFERENCE_MODE = torch.autograd.grad_mode._enter_inference_mode
EXIT_INFERENCE_MODE = torch.autograd.grad_mode._exit_inference_mode
AUTOCAST_SWITCHES = (
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
    torch.set_autocast_enabled,
    torch.set_autocast_dtype,
)


def is_plain_fake(tensor: torch.Tensor) -> bool:
    """False for subclasses, sparse and nested tensors, and vmap's wrappers."""
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_nested


def current_fake_mode() -> Any:
    return torch._guards.TracingContext.get().fake_mode


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def op_name(target: Any) -> str:
    """`add_` for aten.add_.Tensor, and `library::name` outside ATen."""
    return target._schema.name.removeprefix("aten::")


def arguments(target: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, Any, bool]]:
    """The name and value of each argument of an operator, and whether it is written."""
    for position, formal in enumerate(target._schema.arguments):
        default = formal.default_value if formal.has_default_value() else None
        actual = args[position] if position < len(args) else kwargs.get(formal.name, default)
        yield formal.name, actual, formal.alias_info is not None and formal.alias_info.is_write


def mutates(target: Any) -> bool:
    """Whether an operator, or any overload of a packet, writes to an argument."""
    if isinstance(target, OpOverload):
        return bool(target._schema.is_mutable)
    return any(schema.is_mutable for schema in target._schemas.values())


def changes_view_in_place(target: Any) -> bool:
    """For a target in Dynamo's graph, such as `unsqueeze_`, `t_` or `detach_`."""
    name = getattr(target, "__name__", str(target)).partition(".")[0]
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else []
    return any(torch.Tag.inplace_view in getattr(packet, one).tags for one in overloads)


def is_composite(target: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return target.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(
        target.name(), key
    )


@contextmanager
def fake_execution(fake_mode: Any) -> Iterator[None]:
    """Run operators on fake tensors as Dynamo did, leaving autocast's state as it was found."""
    with ExitStack() as stack:
        for device in ("cpu", "cuda"):
            enabled, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
            stack.callback(torch.set_autocast_enabled, device, enabled)
            stack.callback(torch.set_autocast_dtype, device, dtype)
        stack.enter_context(fake_mode)
        stack.enter_context(enable_python_dispatcher())
        if fake_mode.shape_env is not None:
            stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


def graph_break(module: fx.GraphModule) -> tuple[str, list[FrameSummary]] | None:
    """Why and where Dynamo ended this graph before the function's end."""
    cause: Any = getattr(module, "compile_subgraph_reason", None)
    return (cause.reason, cause.user_stack) if cause is not None and cause.graph_break else None


def returns_a_view_of(module: fx.GraphModule, positions: list[int]) -> bool:
    """Whether a result shares the storage of one of the inputs at these positions."""

    def storages(nodes: list[fx.Node]) -> set[int]:
        examples = tensors_in([node.meta.get("example_value") for node in nodes])
        return {storage_id(example) for example in examples if is_plain_fake(example)}

    inputs = module.graph.find_nodes(op="placeholder")
    results = module.graph.output_node().all_input_nodes
    return not storages(results).isdisjoint(storages([inputs[n] for n in positions]))


def copy_node(graph: fx.Graph, node: fx.Node, lookup: Callable[[fx.Node], Any]) -> fx.Node:
    copy = graph.node_copy(node, lookup)
    if hasattr(node, "_dynamo_source"):
        copy._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    return copy


def runnable(module: fx.GraphModule) -> Callable[..., Any]:
    """The graph as a function, with what Dynamo leaves to AOTAutograd made good."""
    from torch.utils.checkpoint import checkpoint

    def replayed(body: Any, *args: Any, **settings: Any) -> Any:
        """Dynamo's own checkpoint would draw another dropout mask for backward."""
        return checkpoint(body, *args, use_reentrant=False)

    def set_data(tensor: torch.Tensor, *source: Any) -> torch.Tensor:
        """`module.to()` sets a parameter to itself, which would cut it off from earlier graphs."""
        if len(source) != 1 or source[0] is not tensor:
            return tensor.set_(*source)
        torch.autograd.graph.increment_version(tensor)
        return tensor

    for part in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        for node in part.graph.nodes:
            if is_higher_order(node.target) and node.target.name() == "tag_activation_checkpoint":
                node.target = replayed
            elif node.target is torch.Tensor.set_ and not node.kwargs:
                node.target = set_data
        part.recompile()
    return module.forward


# Symbolic sizes


def symbolic(number: Any) -> Any:
    """A SymInt, SymFloat or SymBool as sympy, or as a Python number if it is constant."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    expr = number.node.expr
    if expr.free_symbols:
        return expr
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(number)]
    return kind(expr)


def symbols_of(number: Any) -> list[sympy.Expr]:
    """Its expression before and after the shape environment's replacements."""
    return [number.node._expr, number.node.expr]


def example_of(shape_env: Any, expr: sympy.Expr) -> int | None:
    """The value in the call being compiled; None if it depends on a tensor's contents."""
    values = getattr(shape_env, "backed_var_to_val", None) or shape_env.var_to_val
    value = expr.xreplace(values)
    return int(value) if not getattr(value, "free_symbols", None) else None


def guess_of(number: Any) -> int:
    """`guess`, for an int or a SymInt."""
    return number if isinstance(number, int) else guess(number.node.shape_env, number.node.expr)


def guess(shape_env: Any, expr: sympy.Expr) -> int:
    """The example, with each symbol that has none at a small value within its range."""
    unknown = [symbol for symbol in expr.free_symbols if example_of(shape_env, symbol) is None]
    ranges = {symbol: shape_env.var_to_range[symbol] for symbol in unknown}
    chosen = {s: sympy.Integer(min(max(r.lower, 2), r.upper)) for s, r in ranges.items()}
    return example_of(shape_env, expr.xreplace(chosen)) or 0


def floor_divide(size: Any, divisor: Any) -> Any:
    """sympy's own `//` makes a fraction, which the shape environment cannot reason about."""
    from torch.utils._sympy.functions import FloorDiv

    return FloorDiv(sympy.sympify(size), sympy.sympify(divisor))


def fixed_by_guards(shape_env: Any) -> dict[sympy.Expr, sympy.Expr]:
    """Symbols and quotients that can take only one value, though they are still spelled out."""
    fixed = {}
    for condition in (guard.expr for guard in (shape_env.guards if shape_env else ())):
        if isinstance(condition, sympy.Eq):
            rest, term = shape_env.replace(condition.lhs - condition.rhs).as_coeff_Add()
            factor, unknown = term.as_coeff_Mul()
            if unknown.free_symbols and not (unknown.is_Add or unknown.is_Mul):
                fixed[unknown] = -rest / factor
    return fixed


def always(shape_env: Any, condition: Any) -> bool:
    return bool(shape_env._maybe_evaluate_static(condition))


def guard(shape_env: Any, condition: Any) -> bool:
    """Decide by the example, and make the compiled graph depend on the answer."""
    return bool(shape_env.evaluate_expr(condition))


def to_symint(shape_env: Any, expr: sympy.Expr) -> torch.SymInt:
    return shape_env.create_symintnode(expr, hint=example_of(shape_env, expr))


def emit_symbolic(graph: fx.Graph, expr: sympy.Expr, known: Mapping[sympy.Expr, fx.Node]) -> Any:
    """Append the nodes that compute an expression from those of its symbols."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    tracer = fx.proxy.GraphAppendingTracer(graph)

    def rounding(function: Callable[..., int]) -> Any:
        """Python's own would want a real number."""
        return staticmethod(
            lambda x, dtype: tracer.create_proxy("call_function", function, (x,), {})
        )

    class Emitter(PythonReferenceAnalysis):
        ceil_to_int, floor_to_int = rounding(math.ceil), rounding(math.floor)
        trunc_to_int, round_to_int = rounding(math.trunc), rounding(round)
        int_truediv = staticmethod(operator.truediv)

    proxies = {symbol: fx.Proxy(known[symbol], tracer) for symbol in expr.free_symbols}
    result = sympy_interp(Emitter, proxies, expr)
    return result.node if isinstance(result, fx.Proxy) else result


# Steering Dynamo

register_backend = torch._dynamo.register_backend


def free_moving_attributes() -> None:
    """Make symbolic, from the next compilation on, each int attribute that the function being
    compiled has been seen with two values of. Dynamo holds those of modules constant."""
    from torch._dynamo import pgo
    from torch._dynamo.symbolic_convert import tls

    translator = getattr(tls, "current_tx", None)
    state = translator and pgo.get_code_state().get(pgo.CodeId.make(translator.f_code))
    config: Any = torch.compiler.config
    for name, seen in state.automatic_dynamic.items() if state else ():
        is_moving = seen.scalar is pgo.auto_dynamic and seen.size is pgo.auto_dynamic
        pattern = re.escape(name) + "$"
        if is_moving and re.fullmatch(r"L\[[^,: ]*\.\w+", name):
            config.dynamic_sources = ",".join(
                dict.fromkeys(filter(None, [*config.dynamic_sources.split(","), pattern]))
            )


# oneDNN


def packed_linear(weight: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """x -> x @ weight.T on a copy that is laid out for the CPU once, or None if it cannot be."""
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return None
    ops = torch.ops.mkldnn
    is_bf16 = weight.dtype == torch.bfloat16 and ops._is_mkldnn_bf16_supported()
    if weight.dtype != torch.float32 and not is_bf16:
        return None
    packed = ops._reorder_linear_weight(weight.detach(), 16)  # a hint at the batch size
    return lambda x: ops._linear_pointwise.default(x, packed, None, "none", [], "")
