"""The report's contents: plain values that print readably."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

_NOT_OURS = {
    "reference": " (plain PyTorch, not a fused kernel)",
    "products": " (two of PyTorch's matrix products, in the other order)",
    "pytorch": " (its scaled_dot_product_attention, not a kernel of attnfuse's)",
}


@dataclass(frozen=True)
class Location:
    file: str = "<unknown>"
    line: int = 0
    code: str = ""
    module: str = ""  # its path in the model, such as "model.layers.0.self_attn"

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f" in {self.module}" if self.module else "")


@dataclass
class FusedSite:
    location: Location
    formula: str
    heads: str
    mask: str
    cache: str
    kernel: str  # "cpu", "triton", "products", "pytorch" or "reference"
    saved_bytes: int  # of the intermediate tensors that are no longer made
    before: str = field(repr=False)
    after: str = field(repr=False)
    # From `explain`: [row block, key tile] of the first head; 0 skipped, 1 full, 2 partly masked.
    tiles: Tensor | None = field(default=None, repr=False)
    why: str = ""  # that kernel was chosen
    # From `explain(..., timed=True)`: its forward pass, and eager's for the code that it replaced.
    seconds: float | None = None
    seconds_before: float | None = None
    table_bytes: int = 0  # of the masks and biases that the graph still builds for every pair

    @property
    def facts(self) -> dict[str, str]:
        kernel = self.kernel + _NOT_OURS.get(self.kernel, "")
        facts = {"formula": self.formula, "heads": self.heads, "mask": self.mask}
        if self.tiles is not None and self.tiles.numel():
            facts["tiles"] = f"{int((self.tiles == 0).sum())} of {self.tiles.numel()} skipped"
        if self.seconds and self.seconds_before:
            times = self.seconds * 1e3, self.seconds_before * 1e3
            facts["time"] = "{:.3g} ms, where the code that it replaced takes {:.3g} ms".format(
                *times
            )
        if self.table_bytes:
            size = show_bytes(self.table_bytes)
            facts["builds"] = f"a mask or a bias for every pair, outside the kernel ({size})"
        return facts | {
            "cache": self.cache,
            "kernel": kernel,
            "why": self.why,
            "saves": show_bytes(self.saved_bytes),
        }

    def __str__(self) -> str:
        return _entry(self.location, self.facts)


@dataclass
class InBlocks:
    """The user's own operators, run on a block of queries at a time. It is not a kernel."""

    location: Location
    reason: str  # why no kernel runs it
    operators: list[str]
    passes: int  # over the blocks, in forward
    skips_keys: bool  # that a mask hides from a whole block
    saved_bytes: int
    is_attention: bool  # False for a loss, and for a few rows of a fused site's weights

    @property
    def facts(self) -> dict[str, str]:
        passes = "1 pass" if self.passes == 1 else f"{self.passes} passes"
        return {
            "runs": ", ".join(self.operators),
            "blocks": passes + (", without the keys that a mask hides" if self.skips_keys else ""),
            "why": self.reason,
            "saves": show_bytes(self.saved_bytes),
        }

    def __str__(self) -> str:
        return _entry(self.location, self.facts)


@dataclass
class LeftAlone:
    location: Location
    reason: str
    advice: str
    is_attention: bool  # False for a router's or a classifier's softmax

    @property
    def facts(self) -> dict[str, str]:
        return {"code": self.location.code, "why": self.reason, "to do": self.advice}

    def __str__(self) -> str:
        return _entry(self.location, self.facts)


@dataclass(frozen=True)
class CacheWrite:
    location: Location
    op: str  # "kv_update", or "native" for PyTorch's own write on the base tensor
    tensors: int  # 2 where K and V share a launch
    reason: str = ""  # why it is native

    @property
    def facts(self) -> dict[str, str]:
        count = "1 tensor" if self.tensors == 1 else f"{self.tensors} tensors"
        return {"write": f"{self.op}, {count} in place", "why": self.reason}

    def __str__(self) -> str:
        return _entry(self.location, self.facts)


@dataclass(frozen=True)
class GraphBreak:
    location: Location
    reason: str

    @property
    def facts(self) -> dict[str, str]:
        return {"code": self.location.code, "why": self.reason}

    def __str__(self) -> str:
        return _entry(self.location, self.facts)


@dataclass
class Graph:
    """One graph that Dynamo handed to the backend."""

    sites: list[FusedSite]
    left_alone: list[LeftAlone]
    writes: list[CacheWrite]
    graph_break: GraphBreak | None  # what ended it
    error: str | None
    before: str = field(repr=False)
    after: str = field(repr=False)
    kernels: dict[str, str] = field(repr=False)  # generated source, by file name
    blocks: list[InBlocks] = field(default_factory=list)


@dataclass
class Report:
    graphs: list[Graph] = field(default_factory=list)
    not_compiled: list[LeftAlone] = field(default_factory=list)  # ran outside every graph
    output: Any = field(default=None, repr=False)

    @property
    def sites(self) -> list[FusedSite]:
        return [site for graph in self.graphs for site in graph.sites]

    @property
    def blocks(self) -> list[InBlocks]:
        return [entry for graph in self.graphs for entry in graph.blocks]

    @property
    def left_alone(self) -> list[LeftAlone]:
        return [site for graph in self.graphs for site in graph.left_alone] + self.not_compiled

    @property
    def writes(self) -> list[CacheWrite]:
        return [write for graph in self.graphs for write in graph.writes]

    @property
    def graph_breaks(self) -> list[GraphBreak]:
        return list(dict.fromkeys(g.graph_break for g in self.graphs if g.graph_break))

    @property
    def errors(self) -> list[str]:
        return [graph.error for graph in self.graphs if graph.error]

    @property
    def headline(self) -> str:
        in_blocks = sum(entry.is_attention for entry in self.blocks)
        total = len(self.sites) + in_blocks + sum(site.is_attention for site in self.left_alone)
        kernels = [site.kernel for site in self.sites]
        unfused, theirs = kernels.count("reference"), kernels.count("pytorch")
        line = f"{len(kernels) - unfused - theirs} of {total} attention sites fused"
        if tables := sum(bool(site.table_bytes) for site in self.sites):
            line += f" ({tables} with a table for every pair)"
        if theirs:
            line += f", and {theirs} on PyTorch's own kernel"
        if unfused:
            line += f", and {unfused} rewritten but running on the PyTorch reference"
        if in_blocks:
            line += f", and {in_blocks} run in blocks of queries"
        saved = sum([x.saved_bytes for x in self.sites] + [x.saved_bytes for x in self.blocks])
        return line + (f"; {show_bytes(saved)} of intermediates not made" if saved else "")

    @property
    def sections(self) -> dict[str, list[list[Any]]]:
        """The entries under each heading. Layers that are alike form one group."""
        found: dict[str, list[Any]] = {
            "Rewritten": self.sites,
            "In blocks of queries": self.blocks,
            "Attention left alone": [site for site in self.left_alone if site.is_attention],
            "Other softmaxes": [site for site in self.left_alone if not site.is_attention],
            "Cache writes": self.writes,
            "Graph breaks": self.graph_breaks,
        }
        return {title: _grouped(entries) for title, entries in found.items() if entries}

    def __str__(self) -> str:
        lines = [f"attnfuse: {self.headline}", *self.errors]
        for title, groups in self.sections.items():
            lines.append(f"\n{title}")
            for first, *others in groups:
                modules = [other.location.module or "the same place" for other in others]
                if len(modules) > 3:
                    modules = [f"{len(modules)} more, from {modules[0]} to {modules[-1]}"]
                lines.append(_entry(first.location, first.facts | {"also in": ", ".join(modules)}))
        return "\n".join(lines)


def show_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def _grouped(entries: list[Any]) -> list[list[Any]]:
    groups: dict[tuple[Any, ...], list[Any]] = {}
    for entry in entries:
        key = (entry.location.file, entry.location.line, *entry.facts.values())
        groups.setdefault(key, []).append(entry)
    return list(groups.values())


def _entry(location: Location, facts: dict[str, str]) -> str:
    shown = {name: fact.replace("\n", "\n" + " " * 13) for name, fact in facts.items() if fact}
    return "\n".join([f"  {location}", *(f"    {name:<8} {fact}" for name, fact in shown.items())])
