"""Graphs and nodes as text, and where in the user's source they came from."""

import os
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from attnfuse.passes.capture.trace import Value
from attnfuse.report.records import Location

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in .*\n(?! *File ") *(.*)', re.MULTILINE)
_TORCH = os.path.dirname(torch.__file__) + os.sep


def is_users(file: str) -> bool:
    return not file.startswith(_TORCH)


def location(node: fx.Node | None) -> Location:
    meta = {} if node is None else node.meta
    frames = _FRAME.findall((meta.get("stack_trace") or "") + "\n")
    frames = [frame for frame in frames if is_users(frame[0])] or frames or [("<unknown>", 0, "")]
    file, line, code = frames[-1]
    modules = [path for path, _ in (meta.get("nn_module_stack") or {}).values()]
    return Location(file, int(line), code, _module_path(modules[-1]) if modules else "")


def _module_path(source: str) -> str:
    """L['self']._modules['layers'][0].attn is layers.0.attn"""
    source = re.sub(r"^\w+(\['args'\]\[\d+\]|\['\w+'\])?", "", source)
    parts = re.sub(r"\[(['\"]?)(.*?)\1\]", r".\2", source).split(".")
    return ".".join(part for part in parts if part not in ("", "_modules", "_orig_mod"))


def users_name(value: Value) -> str | None:
    """The variable or attribute that holds the tensor."""
    if (node := value.node) is None:
        return None
    name = re.sub(r"(_\d+|_+)$", "", node.name)
    if node.op == "placeholder":
        return re.sub(r"^[lg]_|.*_(modules|parameters|buffers)_", "", name)
    # Dynamo names a node after the variable that it is assigned to, or else after its operator.
    return None if name == getattr(node.target, "__name__", str(node.target)).strip("_") else name


def listing(graphs: Iterable[fx.Graph]) -> str:
    """A Python function for each graph, with shapes in annotations and programs laid out."""
    graphs = list(graphs)
    options: dict[str, Any] = {"verbose": True, "include_stride": False, "include_device": False}
    source = "\n\n".join(graph.python_code("self", **options).src.strip() for graph in graphs)
    source = re.sub(r";  (\w+ = )+None$", "", source, flags=re.MULTILINE)
    programs = _programs(node for graph in graphs for node in graph.nodes)
    for program, name in programs.items():
        source = source.replace(repr(program), name)
    return _definitions(programs) + source + "\n"


def statements(nodes: list[fx.Node]) -> str:
    programs = _programs(nodes)
    return _definitions(programs) + "\n".join(_statement(node, programs) for node in nodes)


def _programs(nodes: Iterable[fx.Node]) -> dict[str, str]:
    calls = (node for node in nodes if getattr(node.target, "namespace", "") == "attnfuse")
    texts = dict.fromkeys(node.args[0] for node in calls if isinstance(node.args[0], str))
    return {str(program): f"PROGRAM_{n}" for n, program in enumerate(texts)}


def _definitions(programs: dict[str, str]) -> str:
    return "".join(f'{name} = """\n{program}\n"""\n\n' for program, name in programs.items())


def _statement(node: fx.Node, programs: dict[str, str]) -> str:
    args = [programs[a] if isinstance(a, str) and a in programs else repr(a) for a in node.args]
    args += [f"{name}={value!r}" for name, value in node.kwargs.items()]
    if node.op == "call_method":
        name = f"{args.pop(0)}.{node.target}"
    elif hasattr(node.target, "namespace"):
        name = str(node.target).removesuffix(".default")
    else:
        name = getattr(node.target, "__name__", str(node.target))
    example = node.meta.get("example_value")
    shape = f"  # {list(example.shape)}" if isinstance(example, torch.Tensor) else ""
    return f"{node.name} = {name}({', '.join(args)}){shape}"
