"""How a Reader looks through each ATen operator. Importing this package registers the rules."""

from attnfuse.passes.recognise.rules import (
    factories,
    moves,
    patterns,
    placements,
    pointwise,
    reductions,
)

__all__ = ["factories", "moves", "patterns", "placements", "pointwise", "reductions"]
