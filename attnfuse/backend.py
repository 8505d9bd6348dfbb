"""The two `torch.compile` backends."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

from torch import Tensor, fx

from attnfuse import aliasing, kernels, ops
from attnfuse import torch_internals as internals
from attnfuse.errors import UnfusedAttention
from attnfuse.options import Options, parse
from attnfuse.passes.rewrite import Outcome, rewrite
from attnfuse.report import describe, dump
from attnfuse.torch_internals import inductor


def inductor_backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`backend="attnfuse"`: rewrite, then compile with Inductor."""
    settings = parse(mode, options)
    outcome = transform(module, settings)
    on_cpu = any(isinstance(x, Tensor) and x.device.type == "cpu" and x.ndim for x in inputs)
    if on_cpu and not inductor.has_compiler():
        advice = "install g++ or clang++, or name a compiler in CXX"
        kernels.warn_once("cpu", f"running unfused, because no C++ compiler works: {advice}")
        return internals.runnable(module)
    merged = aliasing.merged_inputs(outcome.shared_inputs, inputs)
    config = _inductor_config(module, outcome, settings, aliasing.places(merged, inputs))
    if not merged:
        return inductor.compile_graph(module, inputs, config)
    if internals.returns_a_view_of(module, merged):  # AOTAutograd would remake it wrongly
        return internals.runnable(module)
    plain = internals.runnable(fx.GraphModule(module, copy.deepcopy(module.graph)))
    compiled = inductor.compile_graph(module, inputs, config)
    return aliasing.only_at_these_places(compiled, plain, merged, inputs)


inductor_backend.reset = inductor.reset_cuda_graphs  # type: ignore[attr-defined]


def eager_backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`backend="attnfuse_eager"`: rewrite, then run the graph as it is."""
    transform(module, parse(mode, options))
    return internals.runnable(module)


def _register_if_not_installed() -> None:
    """In a bare checkout there is no entry point, so importing the package has to do."""
    if "attnfuse" not in entry_points(group="torch_dynamo_backends").names:
        internals.register_backend(inductor_backend, name="attnfuse")
        internals.register_backend(eager_backend, name="attnfuse_eager")


_register_if_not_installed()


def transform(module: fx.GraphModule, settings: Options) -> Outcome:
    """Rewrite the graph in place, and tell the user whatever the options ask for."""
    outcome = rewrite(module)
    if outcome.has_writes:  # a cache's position moves at each step
        internals.free_moving_attributes()
    if settings.dump is not None:
        dump.add(settings.dump, describe.graph(outcome, module))
    if outcome.error is not None:
        if settings.strict:
            raise outcome.error
        warnings.warn(f"attnfuse: {outcome.failure}", RuntimeWarning, stacklevel=2)
    if settings.strict and (unfused := [s for s in describe.left_alone(outcome) if s.is_attention]):
        raise UnfusedAttention("\n".join(["attnfuse: attention is not fused:", *map(str, unfused)]))
    return outcome


def _inductor_config(
    module: fx.GraphModule, outcome: Outcome, settings: Options, places: object
) -> dict[str, Any]:
    config = dict(settings.inductor)
    if outcome.leaves_attention:  # Inductor's own attention templates miscompute some of it
        config["pattern_matcher"] = False
    if _writes_a_cache(module, outcome):
        # It would move a read of the old contents past the write, which then needs a copy.
        config.setdefault("reorder_for_locality", False)
    marked = inductor.CACHE_KEY_EXTRAS
    key = {"attnfuse": f"{ops.source_hash()} {places}"}  # it leaves out where merged inputs lie
    return config | {marked: config.get(marked, inductor.setting(marked)) | key}


def _writes_a_cache(module: fx.GraphModule, outcome: Outcome) -> bool:
    operators = [node.target for node in module.graph.nodes if internals.is_operator(node.target)]
    ours = (target for target in operators if str(target).startswith("attnfuse."))
    return outcome.has_writes or any(map(internals.mutates, ours))
