"""Tile sizes, warps and stages for each architecture.

The entries are chosen from compiler output, to fit shared memory without spilling. They have not
been timed. Those in `tiles.json`, which `make gpu` measures, take their place.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

Work = Literal["prefill", "decode", "backward"]
SMALLEST = 16  # tl.dot takes no shorter side
WINDOW = 32  # how many tiles a program classifies at once


@dataclass(frozen=True)
class Tiles:
    own: int  # the rows, or for K and V's gradients the keys, that a program keeps
    other: int  # how many of the others it takes at a time
    warps: int
    stages: int
    step: int = 256  # a product over more features than this is streamed, so many at a time
    width: int = 256  # wider results are shared between programs
    # A thread's limit, on NVIDIA. Left to itself, ptxas spills to fit more programs on a processor.
    registers: int | None = 255
    tma: bool = False  # whether the other tiles are fetched by descriptors

    @property
    def options(self) -> dict[str, int]:
        limit = {} if self.registers is None else {"maxnreg": self.registers}
        return {"num_warps": self.warps, "num_stages": self.stages, **limit}


# For half precision, by the widest head: up to 64, 128, 256, and beyond. Then for float32.
_Row = tuple[Tiles, ...]
_WIDE, _SINGLE = Tiles(16, 32, 4, 2, step=64), Tiles(32, 32, 8, 2, step=16, width=128)
_DECODE: _Row = (
    Tiles(16, 64, 4, 3),
    Tiles(16, 64, 4, 3),
    Tiles(16, 32, 4, 3),
    _WIDE,
    replace(_SINGLE, own=16),
)
_BACKWARD_WIDE: _Row = (
    Tiles(32, 32, 8, 2, step=64, width=128),
    Tiles(32, 32, 8, 2, step=64, width=128),
    Tiles(32, 16, 8, 2, step=16, width=64),
)
_AMPERE: dict[Work, _Row] = {
    "prefill": (Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 3), Tiles(64, 32, 8, 2), _WIDE, _SINGLE),
    "decode": _DECODE,
    "backward": (Tiles(64, 32, 4, 3), Tiles(32, 32, 8, 3), *_BACKWARD_WIDE),
}
_HOPPER: dict[Work, _Row] = {
    "prefill": (Tiles(64, 64, 4, 3), Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 2), _WIDE, _SINGLE),
    "decode": _DECODE,
    "backward": (Tiles(64, 32, 4, 3), Tiles(128, 32, 8, 3), *_BACKWARD_WIDE),
}
_ROWS: dict[str, dict[Work, _Row]] = {
    "sm_80": _AMPERE,
    "sm_86": _AMPERE,
    "sm_90": _HOPPER,
    "sm_100": _AMPERE,
    # Its wavefronts are twice as wide, and it has 64 KiB of shared memory.
    "gfx942": {
        work: tuple(replace(tiles, warps=4, stages=1, registers=None) for tiles in row)
        for work, row in _AMPERE.items()
    },
    # The interpreter's time goes by the number of operations, whatever their size.
    "interpreter": dict.fromkeys(_AMPERE, (Tiles(64, 64, 4, 1),) * 5),
}
_COLUMNS = ("64", "128", "256", "wider", "float32")
# By architecture, and then by a name such as "prefill 128" or "prefill 128 tma".
TABLES = {
    architecture: {
        f"{work} {column}": tiles for work in rows for column, tiles in zip(_COLUMNS, rows[work])
    }
    for architecture, rows in _ROWS.items()
}
# FlexAttention's measured size, with one stage less. With that stage it spills in these kernels,
# as do its other sizes for sm_80, sm_86 and sm_120.
TABLES["sm_80"]["prefill 256"] = Tiles(32, 64, 4, 2)
# With no addresses to keep in registers, some tiles can be larger.
TABLES["sm_90"] |= {
    "prefill 64 tma": Tiles(64, 128, 4, 3, tma=True),
    "prefill 128 tma": Tiles(128, 128, 8, 3, tma=True),
    "prefill 256 tma": Tiles(128, 32, 8, 2, tma=True),
    "backward 64 tma": Tiles(128, 64, 8, 3, tma=True),
    "backward 128 tma": Tiles(128, 64, 8, 3, tma=True),
}
TABLES["interpreter"] |= {
    f"{work} {column} tma": Tiles(64, 64, 4, 1, tma=True)
    for work in ("prefill", "backward")
    for column in ("64", "128", "float32")
}
for _architecture, _measured in json.loads(
    Path(__file__).with_name("tiles.json").read_text()
).items():
    TABLES[_architecture] |= {name: Tiles(**fields) for name, fields in _measured.items()}


def padded(size: int) -> int:
    return max(SMALLEST, 1 << (size - 1).bit_length())


def entry_name(work: Work, head_size: int, half: bool) -> str:
    return f"{work} {_COLUMNS[sum(head_size > limit for limit in (64, 128, 256)) if half else 4]}"


def choose(architecture: str, name: str, tma: bool, extra_tiles: bool) -> Tiles:
    """With `extra_tiles`, more than scores is alive: a bias, dropout, a second product."""
    table = TABLES[architecture]
    tiles = table.get(f"{name} tma", table[name]) if tma else table[name]
    return replace(tiles, other=min(tiles.other, 32)) if extra_tiles else tiles


def fallbacks(tiles: Tiles) -> list[Tiles]:
    """These tiles, then ever smaller ones for a device or a program that they do not fit."""
    shallow = replace(tiles, stages=min(tiles.stages, 2), other=min(tiles.other, 32), tma=False)
    least = Tiles(SMALLEST, SMALLEST, 4, 1, step=SMALLEST, width=64, registers=tiles.registers)
    return list(dict.fromkeys([tiles, shallow, replace(shallow, stages=1), least]))


def neighbours(tiles: Tiles) -> list[Tiles]:
    """What autotuning tries."""
    changes: list[dict[str, Any]] = [
        {},
        {"other": min(tiles.other * 2, 128)},
        {"other": max(tiles.other // 2, SMALLEST)},
        {"own": max(tiles.own // 2, SMALLEST), "warps": 4},
        {"warps": 4 if tiles.warps == 8 else 8},
        {"stages": tiles.stages + 1},
        {"stages": max(tiles.stages - 1, 1)},
        {"registers": tiles.registers and 128},
    ]
    return list(dict.fromkeys(replace(tiles, **change) for change in changes))
