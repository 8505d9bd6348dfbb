"""A folder with each graph before and after, the generated kernels, and a page about them."""

import threading
from pathlib import Path

from attnfuse.report import page
from attnfuse.report.records import Graph, Report

_reports: dict[Path, Report] = {}  # what this process has compiled, by folder
_lock = threading.Lock()


def add(folder: Path, graph: Graph) -> None:
    with _lock:
        report = _reports.setdefault(folder.resolve(), Report())
        report.graphs.append(graph)
        write(folder, report, first=len(report.graphs) - 1)


def write(folder: Path, report: Report, first: int = 0) -> None:
    files = {"index.html": page.render(report), "report.txt": f"{report}\n"}
    for n, graph in enumerate(report.graphs[first:], first):
        files |= {f"graph_{n}_before.py": graph.before, f"graph_{n}_after.py": graph.after}
        files |= {f"kernel_{name}": source for name, source in graph.kernels.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(content, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise OSError(f"attnfuse: cannot write the dump to {folder}: {error.strerror}") from error
