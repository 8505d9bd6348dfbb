"""The kinds of work for which kernels are measured: the columns of the table of choices."""

from typing import Literal

from attnfuse.compat.symints import is_known

Work = Literal["prefill", "decode", "training", "wide prefill", "wide training", "flex"]

# With a larger head and more keys than this, a tile and its rows may outgrow a core's cache. A mask
# that differs by row makes up for that, as tiles are skipped.
_WIDE_ABOVE = 256


def kind_of_work(
    *, trains: bool, queries: int, keys: int, value_size: int, masks_rows: bool
) -> Work:
    """It adds no guard: a symbolic length counts as a long one."""
    if not trains and is_known(queries == 1):
        return "decode"
    if masks_rows or is_known(keys <= _WIDE_ABOVE) or not is_known(value_size > _WIDE_ABOVE):
        return "training" if trains else "prefill"
    return "wide training" if trains else "wide prefill"
