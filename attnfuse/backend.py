"""The two `torch.compile` backends."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import Tensor, fx

from attnfuse.compat import dispatch, dynamo, inductor
from attnfuse.compat.autograd import in_forward_mode
from attnfuse.compat.faults import (
    attention_patterns,
    donated_arguments,
    dropped_tangents,
    eager_graphs,
    flex_on_cpu,
    inference_mode,
    moving_attributes,
    redrawn_dropout,
    shared_inputs,
)
from attnfuse.compat.faults.shared_inputs import Run
from attnfuse.errors import UnfusedAttention
from attnfuse.ir.work import Work
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import Unavailable
from attnfuse.options import Options, parse
from attnfuse.passes.blocks.stage import BlockSettings
from attnfuse.passes.capture import flex
from attnfuse.passes.indexing.sizes import Sizes
from attnfuse.passes.recognise.operands import Call
from attnfuse.passes.rewrite.graph import Outcome, rewrite
from attnfuse.report import code, describe, dump, words
from attnfuse.runtime import (
    blocks,
    choices,
    launch,
    library,
    lowerings,
    ops,
    recurrence,  # noqa: F401  (these two define ops)
    unmasked,  # noqa: F401
)

# From a rewritten graph, its example inputs and those of them that overlap, to a function.
_Finish = Callable[[fx.GraphModule, Sequence[Any], shared_inputs.Groups, Outcome, Options], Run]


def inductor_backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Run:
    """`backend="attnfuse"`: rewrite, then compile with Inductor."""
    return _compile(module, inputs, parse(mode, options), _with_inductor)


inductor_backend.reset = inductor.reset_cuda_graphs  # type: ignore[attr-defined]


def eager_backend(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Run:
    """`backend="attnfuse_eager"`: rewrite, then run the graph as it is."""
    return _compile(module, inputs, parse(mode, options), _as_it_is)


def _register_if_not_installed() -> None:
    """In a bare checkout there is no entry point, so importing the package has to do."""
    if "attnfuse" not in entry_points(group="torch_dynamo_backends").names:
        dynamo.register_backend(inductor_backend, name="attnfuse")
        dynamo.register_backend(eager_backend, name="attnfuse_eager")


_register_if_not_installed()
flex_on_cpu.allow_training()


@dataclass(frozen=True)
class _Kernels:
    settings: Options

    @property
    def blocks(self) -> BlockSettings:
        return BlockSettings(self._large, self.settings.has_inductor, self.settings.may_guard)

    def _large(self, device: torch.device) -> int:
        stated = self.settings.blocks_from
        return blocks.usual_size(device) if stated is None else stated

    def choose(self, device: torch.device, dtype: torch.dtype, work: Work) -> tuple[bool, str]:
        return choices.choose(self.settings.prefer, device, dtype, work)

    def obstacle(self, call: Call, sizes: Sizes) -> str | None:
        geometry = Geometry(*call.example(sizes))
        try:
            with dispatch.real_tensors():
                launch.require_kernel(call.program, geometry)
        except Unavailable as error:
            if not self.settings.strict:
                lowerings.warn_of_fallback(call.program, "as written", error)
            return str(error)
        except ValueError:  # ATTNFUSE_KERNEL is invalid, which the first call will report
            pass
        return None


def transform(module: fx.GraphModule, settings: Options) -> Outcome:
    """Rewrite the graph in place, and tell the user whatever the options ask for."""
    outcome = rewrite(module, _Kernels(settings))
    if outcome.has_writes:  # a cache's position moves at each step
        moving_attributes.free_moving_attributes()
    if settings.dump is not None:
        dump.add(settings.dump, describe.graph(outcome, module))
    if outcome.errors:
        if settings.strict:
            raise outcome.errors[0]
        warnings.warn(f"attnfuse: {outcome.failure}", RuntimeWarning, stacklevel=2)
    left = describe.left_alone(outcome, {}) if settings.strict else []
    if unfused := [site for site in left if site.is_attention]:
        raise UnfusedAttention("\n".join(["attnfuse: attention is not fused:", *map(str, unfused)]))
    _warn_of_quadratic_flex(outcome)
    return outcome


def _warn_of_quadratic_flex(outcome: Outcome) -> None:
    """FlexAttention promises linear memory, which is lost if neither compiler can take a call."""
    for plan in (done.plan for done in outcome.rewrites):
        unfused = [(site.softmax.owner, site.decline) for site in plan.left_alone]
        unread = [
            (fusion.candidate.product.owner, fusion.choice.unread_step) for fusion in plan.fusions
        ]
        for call, decline in [*unfused, *unread]:
            if decline is not None and flex.is_beyond_inductor(call):
                why, where = words.declined(decline)[0], code.location(call)
                lowerings.warn_once(f"flex_attention at {where} takes quadratic memory: {why}")


def _compile(
    module: fx.GraphModule, examples: Sequence[Any], settings: Options, finish: _Finish
) -> Run:
    dropped_tangents.guard_forward_mode()
    original = module.graph
    has_inductor = finish is _with_inductor and inductor.has_compiler()
    outcome = transform(module, replace(settings, has_inductor=has_inductor))
    written = tuple(n for n, storage in outcome.inputs.items() if storage.writes)
    if not written:
        return finish(module, examples, (), outcome, settings)
    if original is module.graph:  # what comes next changes it in place
        original = copy.deepcopy(original)

    def compile_again(merged: shared_inputs.Groups) -> Run:
        """AOTAutograd can fail on overlapping inputs, so a later call with those skips Inductor."""
        fresh = fx.GraphModule(module, copy.deepcopy(original))
        return torch.compile(
            fresh.forward,
            backend=partial(_compile, settings=settings, finish=_as_it_is if merged else finish),
        )

    inputs = shared_inputs.Inputs(tuple(outcome.inputs), written)
    run = finish(module, examples, inputs.overlapping(examples), outcome, settings)
    return shared_inputs.for_each_overlap(run, compile_again, inputs, examples)


def _as_it_is(module: fx.GraphModule, *unused: Any) -> Run:
    return eager_graphs.runnable(module)


def _with_inductor(
    module: fx.GraphModule,
    examples: Sequence[Any],
    merged: shared_inputs.Groups,
    outcome: Outcome,
    settings: Options,
) -> Run:
    if in_forward_mode():  # Inductor's code would drop the inputs' tangents
        return eager_graphs.runnable(module)
    on_cpu = any(isinstance(x, Tensor) and x.device.type == "cpu" and x.ndim for x in examples)
    if on_cpu and not inductor.has_compiler():
        advice = "install g++ or clang++, or name a compiler in CXX"
        lowerings.warn_once(f"running without Inductor, as no C++ compiler works: {advice}")
        return eager_graphs.runnable(module)
    config = _inductor_config(
        module, outcome, settings, (merged, shared_inputs.places(merged, examples))
    )
    if not merged:
        return _compiled(module, examples, config)
    # AOTAutograd would remake such a view wrongly.
    if shared_inputs.returns_a_view_of(module, [n for group in merged for n in group]):
        return eager_graphs.runnable(module)
    plain = eager_graphs.runnable(fx.GraphModule(module, copy.deepcopy(module.graph)))
    return shared_inputs.only_at_these_places(
        _compiled(module, examples, config), plain, merged, examples
    )


def _compiled(module: fx.GraphModule, examples: Sequence[Any], config: dict[str, Any]) -> Run:
    is_inference = inference_mode.replace_inference_mode(module)
    with (
        redrawn_dropout.never_recomputing(ops.snapshot),
        attention_patterns.switched_off(),
        donated_arguments.kept_from_regions(module),
    ):
        run = inductor.compile_graph(module, examples, config)
    return torch.inference_mode()(lambda *args: run(*args)) if is_inference else run


def _inductor_config(
    module: fx.GraphModule, outcome: Outcome, settings: Options, places: object
) -> dict[str, Any]:
    config = dict(settings.inductor)
    if _writes_a_cache(module, outcome):
        # It would move a read of the old contents past the write, which then needs a copy.
        config.setdefault("reorder_for_locality", False)
    marked = inductor.CACHE_KEY_EXTRAS
    key = {"attnfuse": f"{library.source_hash()} {places}"}  # Inductor's key lacks the offsets
    return config | {marked: config.get(marked, inductor.setting(marked)) | key}


def _writes_a_cache(module: fx.GraphModule, outcome: Outcome) -> bool:
    operators = [node.target for node in module.graph.nodes if dispatch.is_operator(node.target)]
    ours = (target for target in operators if str(target).startswith("attnfuse."))
    return outcome.has_writes or any(map(dispatch.mutates, ours))
