"""One new token for each sequence: contiguous keys, pages, and caches that are not full."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

from benchmarks.machine import Machine
from benchmarks.prefill import Job
from benchmarks.race import OURS, Row, compiled, race

HEAD_SIZE, GROUP, PAGE, FILLED = 128, 4, 16, 2048


def attend(q: Tensor, k: Tensor, v: Tensor, keep: Tensor | None = None) -> Tensor:
    k, v = (x[:, :, None].expand(-1, -1, GROUP, -1, -1).flatten(1, 2) for x in (k, v))
    scores = q @ k.mT * HEAD_SIZE**-0.5
    return (scores if keep is None else scores.masked_fill(~keep, -torch.inf)).softmax(-1) @ v


def sdpa(q: Tensor, k: Tensor, v: Tensor, keep: Tensor | None = None) -> Tensor:
    """Its best form: each group's heads folded into rows."""
    return F.scaled_dot_product_attention(q.view(*k.shape[:2], GROUP, -1), k, v, keep)


def folded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q.view(*k.shape[:2], GROUP, -1) @ k.mT * HEAD_SIZE**-0.5).softmax(-1) @ v


def contiguous(machine: Machine) -> Iterator[Job]:
    """Shapes are sequences x KV heads x keys, with 4 query heads of 128 to each KV head. The
    peers have those heads folded into rows; attnfuse is given `repeat_kv`."""
    for dtype in dict.fromkeys((machine.dtype, torch.bfloat16)):
        yield functools.partial(_contiguous, (8, 8, 8192), dtype)
    for shape in ((1, 1, 2**18), (1, 8, 512), (1, 8, 32)):
        yield functools.partial(_contiguous, shape, machine.dtype)


def _contiguous(shape: tuple[int, int, int], dtype: torch.dtype) -> Row:
    q = torch.randn(shape[0], shape[1] * GROUP, 1, HEAD_SIZE, dtype=dtype)
    k, v = (torch.randn(*shape, HEAD_SIZE, dtype=dtype) for _ in "kv")
    functions = {
        OURS: compiled(attend, OURS),
        "eager": folded,
        "Inductor": compiled(folded),
        "SDPA": sdpa,
        "Inductor + SDPA": compiled(sdpa),
        "Flex": compiled(lambda q, k, v: flex_attention(q, k, v, enable_gqa=True)),
    }
    name = f"{' x '.join(map(str, shape))}, {str(dtype).removeprefix('torch.')}"
    contenders = {who: functools.partial(f, q, k, v) for who, f in functions.items()}
    return race(name, dict(contenders), flops=4 * q.numel() * shape[2], reads=(k, v))


def _static_step(core, q, new, pool, position):  # type: ignore[no-untyped-def]
    k, v = pool[0], pool[1]
    k.index_copy_(2, position, new)
    v.index_copy_(2, position, new)
    return core(q, k, v, (torch.arange(k.shape[2], device=q.device) <= position)[None])


def _paged_step(core, q, new, pool, position, table):  # type: ignore[no-untyped-def]
    for pages in pool:
        pages[table[position // PAGE], position % PAGE] = new[0].transpose(0, 1)
    k, v = (pages[table].flatten(0, 1).transpose(0, 1)[None] for pages in pool)
    return core(q, k, v, (torch.arange(k.shape[2], device=q.device) <= position)[None])


def unfilled(machine: Machine) -> Iterator[Job]:
    """A step that writes one token and attends, with 2,048 tokens filled and 8 KV heads. The
    paged source gathers every page of its table, as the static one reads its whole cache."""
    for paged in (False, True):
        for capacity in (4096, 65536):
            yield functools.partial(_unfilled, capacity, paged, machine.dtype)


def _unfilled(capacity: int, paged: bool, dtype: torch.dtype) -> Row:
    q, new = (torch.randn(1, heads, 1, HEAD_SIZE, dtype=dtype) for heads in (8 * GROUP, 8))
    layout = (capacity // PAGE, PAGE, 8) if paged else (1, 8, capacity)
    args = [q, new, torch.randn(2, *layout, HEAD_SIZE, dtype=dtype), torch.tensor([FILLED - 1])]
    args += [torch.randperm(capacity // PAGE)] if paged else []
    step = _paged_step if paged else _static_step
    contenders = {
        OURS: functools.partial(compiled(step, OURS), attend, *args),
        "eager": functools.partial(step, attend, *args),
        "Inductor": functools.partial(compiled(step), attend, *args),
        "SDPA": functools.partial(step, sdpa, *args),
    }
    return race(f"{'paged' if paged else 'static'}, capacity {capacity:,}", dict(contenders))
