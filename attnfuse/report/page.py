"""The report as one self-contained HTML page. Jinja escapes everything that it is given."""

import functools
import itertools
from importlib import resources

import jinja2
import torch.nn.functional as F
from torch import Tensor

from attnfuse.report.records import Report
from attnfuse.report.tiles import FULL, PARTIAL, SKIPPED

_MOST_CELLS = 128  # along one side of a drawing


def render(report: Report) -> str:
    return _template().render(report=report, drawing=_drawing)


@functools.cache
def _template() -> jinja2.Template:
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def _drawing(tiles: Tensor) -> dict[str, object]:
    """Runs of like tiles as (kind, column, row, length). Past a size, neighbours are merged."""
    if max(tiles.shape) > _MOST_CELLS:
        size = [min(length, _MOST_CELLS) for length in tiles.shape]
        tiles = F.adaptive_max_pool2d(tiles[None].float(), size)[0].long()
    names, runs = {SKIPPED: "skipped", FULL: "full", PARTIAL: "partial"}, []
    for row, kinds in enumerate(tiles.tolist()):
        column = 0
        for kind, run in itertools.groupby(kinds):
            runs.append((names[kind], column, row, len(list(run))))
            column += runs[-1][-1]
    return {"rows": tiles.shape[0], "columns": tiles.shape[1], "runs": runs}
