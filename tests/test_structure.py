"""Imports go one way, private APIs are touched in one place, and released names stay."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "attnfuse"
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text())
    )
    for path in sorted(PACKAGE.rglob("*.py"))
}
BASE = {"errors", "compat", "stored"}
RUNTIME = BASE | {"ir", "kernels", "runtime"}
# For each part, and for each folder that may not use all its neighbours.
MAY_IMPORT = {
    "errors": set(),
    "compat": set(),
    "stored": set(),
    "options": BASE | {"runtime"},
    "ir": BASE,
    "programs": {"ir"},
    "kernels": BASE | {"ir"},
    "runtime": BASE | {"ir", "kernels", "programs"},
    "passes": BASE | {"ir"},
    "passes.reasons": set(),
    "passes.capture": {"compat", "passes.reasons"},
    "passes.indexing": {"compat", "ir", "passes.reasons", "passes.capture"},
    "passes.recognise": BASE | {"ir", "passes.reasons", "passes.capture", "passes.indexing"},
    "passes.blocks": BASE
    | {"ir", "passes.reasons", "passes.capture", "passes.indexing", "passes.recognise"},
    "serving": RUNTIME | {"programs"},
    "serving.ops": RUNTIME | {"programs", "serving.checks", "serving.fp8", "serving.invariance"},
    "hf": RUNTIME | {"programs", "options", "backend"},
    "report": RUNTIME | {"passes"},
    "backend": RUNTIME | {"passes", "report", "options"},
    "explaining": RUNTIME | {"passes", "report", "options", "backend"},
    "exporting": RUNTIME | {"passes", "report", "options", "backend"},
    "cli": {"hf"},
    "": {"errors", "explaining", "exporting", "report"},
}


def names_in(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports are absolute"
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


def own_imports(tree):
    """The package's modules that are imported anywhere in a tree, functions included."""
    names = {name for node in ast.walk(tree) for name in names_in(node)}
    own = {name for name in names if name.split(".")[0] == "attnfuse"}
    return {name if name in TREES else name.rpartition(".")[0] for name in own}


def is_within(module, parts):
    return any(f"{module}.".startswith(f"attnfuse.{part}.") for part in parts)


@pytest.mark.parametrize("module", TREES)
def test_imports_go_one_way(module):
    part = max((p for p in MAY_IMPORT if is_within(module, [p])), key=len, default="")
    assert part or module == "attnfuse", "a new part needs its row"
    used = own_imports(TREES[module]) - {"attnfuse"}
    assert not [name for name in used if not is_within(name, {part, *MAY_IMPORT[part]})]


def test_there_is_no_circle():
    graph = {module: own_imports(tree) for module, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_no_function_hides_an_import_of_the_package():
    hiding = {
        module
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and own_imports(node)
    }
    assert hiding == {"attnfuse.cli"}  # it turns a missing transformers into a message


def test_no_two_classes_share_a_name():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]


# Those of named tuples and enums, and the names that vLLM gives a layer's scales.
PUBLIC_BY_CUSTOM = {"_replace", "_fields", "_asdict", "_value_", "_k_scale", "_v_scale"}
PRIVATE_BY_CUSTOM = {"shape_env", "hint"}


def private_names(tree):
    for node in ast.walk(tree):
        for name in names_in(node):
            if re.search(r"\._(?!_)", name) and not name.startswith("attnfuse."):
                yield name
        if isinstance(node, ast.Attribute) and node.attr not in PUBLIC_BY_CUSTOM:
            is_own = ast.unparse(node.value) in ("self", "cls", "super()")
            if not is_own and (re.match(r"_(?!_)", node.attr) or node.attr in PRIVATE_BY_CUSTOM):
                yield ast.unparse(node)


@pytest.mark.parametrize("module", [name for name in TREES if not is_within(name, ["compat"])])
def test_private_apis_are_touched_only_in_compat(module):
    assert not list(private_names(TREES[module]))
