"""Opening an enabled model that an earlier release pickled. Those pickles name private classes."""

from typing import Any

from attnfuse.hf import compiler, hooks, progress, subclasses
from attnfuse.hf.roles import BlockRole, ModelRole


def keep_old_names() -> None:
    methods = (_Forward, _Whole, _Block, _CompiledCall, _InitBatching)
    vars(hooks).update({kind.__name__: kind for kind in methods})
    vars(hooks).update(_Generate=_Stored, _OutputLayer=_Stored)
    vars(progress).update(Progress=_Dropped)
    compiler.Compiler.__setstate__ = _upgrade_compiler  # type: ignore[attr-defined]


def _upgrade_compiler(made: compiler.Compiler, state: dict[str, Any]) -> None:
    backend = state["backend"]
    if "mode" in state:  # the first release
        compiler.Compiler.__init__(made, backend, state["mode"], state["options"])
    else:
        compiler.Compiler.__init__(made, backend.compiler_name, None, backend.options)
        made.symbolic_attributes = frozenset(state["symbolic_attributes"])


class _Dropped:
    """A part that nothing needs any more."""


class _Stored(subclasses.Wrapper):
    """A method that an earlier release stored on a module.

    It is unpickled before its module's state, and gives the module its class and its role.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        module = state["module"] if "module" in state else state["model"]
        super().__init__(module, state.get("name") or self.name, state["shadowed"])
        if self.wrapped is None:
            subclasses.move(module)
        if (role := self.role(state)) is not None:
            vars(module)[subclasses.ROLE] = role

    def role(self, state: dict[str, Any]) -> ModelRole | BlockRole | None:
        return None


class _Forward(_Stored):
    name = "forward"

    def role(self, state: dict[str, Any]) -> ModelRole:
        # The first release called its module "model", and compiled every model whole.
        return ModelRole(state["compiler"], state.get("is_whole", "model" in state))


class _Whole(_Stored):
    def role(self, state: dict[str, Any]) -> ModelRole:
        return ModelRole(state["compiler"], is_whole=True)


class _Block(_Stored):
    def role(self, state: dict[str, Any]) -> BlockRole:
        return BlockRole(state["compiler"], state["cache_index"])


class _CompiledCall(_Stored):
    name = "get_compiled_call"


class _InitBatching(_Stored):
    name = "init_continuous_batching"
