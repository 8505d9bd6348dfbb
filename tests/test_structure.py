"""Imports go one way, and private PyTorch is touched in one place."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "attnfuse"
FILES = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py"))
BASE = {"errors", "torch_internals"}
RUNTIME = BASE | {"ir", "kernels", "launch", "ops"}
MAY_IMPORT = {
    "errors": set(),
    "torch_internals": {"aliasing"},
    "aliasing": set(),
    "sharing": {"aliasing", "torch_internals"},
    "options": BASE,
    "ir": BASE,
    "passes": BASE | {"ir"},
    "kernels": BASE | {"ir"},
    "launch": BASE | {"ir", "kernels"},
    "ops": BASE | {"ir", "launch"},
    "serving": RUNTIME,
    "hf": RUNTIME | {"options", "backend"},
    "report": RUNTIME | {"passes"},
    "backend": RUNTIME | {"passes", "report", "options", "sharing"},
    "explaining": RUNTIME | {"passes", "report", "options", "backend"},
    "__init__": {"errors", "explaining", "report"},
    "cli": {"hf"},
}


def imported(name):
    for node in ast.walk(ast.parse((PACKAGE / name).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("name", FILES)
def test_imports_go_one_way(name):
    part = re.split(r"[/.]", name)[0]
    used = {module.split(".")[1] for module in imported(name) if module.startswith("attnfuse.")}
    assert used - {part} <= MAY_IMPORT[part]


def test_private_pytorch_is_touched_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)")
    texts = {name: "\n".join([(PACKAGE / name).read_text(), *imported(name)]) for name in FILES}
    code = {
        name: re.sub(r'""".*?"""|"[^"\n]*"', "", text, flags=re.S) for name, text in texts.items()
    }
    users = [name for name, text in code.items() if private.search(text.replace("torch.ops", ""))]
    assert {name.partition("/")[0] for name in users} == {"torch_internals"}
