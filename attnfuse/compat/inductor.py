"""Compiling with Inductor, and how its code calls attnfuse's ops."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from attnfuse.compat.faults import fusion_order, late_reads

CACHE_KEY_EXTRAS = "unsafe_marked_cacheable_functions"


def config_for(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Inductor's own reading of `mode=` and `options=`, with its errors."""
    return torch._TorchCompileInductorWrapper(mode, dict(options), None).config


def setting(name: str) -> Any:
    from torch._inductor import config

    return getattr(config, name, None)


def option_names() -> list[str]:
    from torch._inductor import config

    return list(config.get_config_copy())


def has_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def has_flex_for_this_cpu() -> bool:
    from torch._inductor.kernel.flex.flex_cpu import check_cpu_supported

    return bool(check_cpu_supported())


def compile_graph(module: fx.GraphModule, inputs: Any, config: dict[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=config)


def in_aten_operators(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo's graph, for a function that needs no gradient."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import tracing
    from torch.fx.experimental.proxy_tensor import make_fx

    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    mode: Any = next(x.fake_mode for x in examples if hasattr(x, "fake_mode"))
    with tracing(None), mode, enable_python_dispatcher():  # a backend is given another fake mode
        return make_fx(module)(*examples)


def reset_cuda_graphs() -> None:
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is not None:
        trees.reset_cudagraph_trees()


def add_direct_call(op: Any, run: Callable[..., Any]) -> None:
    """For Inductor's code, where tensors are plain and autograd is off, so that the dispatcher
    would only cost time. It still takes the op if something is watching for ops."""
    is_profiled, modes = torch._C._autograd._profiler_enabled, torch._C._len_torch_dispatch_stack

    def direct(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs) if kwargs or is_profiled() or modes() else run(*args)

    op.direct = direct


def teach_inductor(op: Any) -> None:
    """Add the op's own rows to Inductor's tables. A graph without the op never reads them.

    Inductor is slow to import, so this waits until something else has done that.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or op in lowering.lowerings:
        return
    from torch._inductor.codegen import custom_extern_kernel_codegen as custom
    from torch._inductor.virtualized import V

    def write_direct_call(node: Any, writeline: Any) -> None:
        node.python_kernel_name += ".direct"
        V.graph.wrapper_code.generate_fallback_kernel(node)

    if hasattr(op, "direct"):
        writer = custom.CustomCodegen(python=write_direct_call)
        custom.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = writer
    lowering.make_fallback(op, warn=False)
    call = lowering.lowerings[op]

    @functools.wraps(call)
    def lower(*args: Any, **kwargs: Any) -> Any:
        fusion_order.keep_order_in(V.graph)
        late_reads.finish_readers(V.graph, op, args, kwargs)
        return call(*args, **kwargs)

    lowering.lowerings[op] = lower
