"""Reads, views and writes of one pool in any order, where Inductor is free to reorder them."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.compare import agree
from tests.generated.budget import batches, examples
from tests.generated.sources import Source

# `a` and `b` are [heads, keys, size], and may be views of the pool. `x` is a new name for another.
VIEWS = ["pool[0]", "pool[1]", "pool.unbind()[1]", "pool.flatten(0, 1)[1:3]", "other"]
READS = [
    "{x} = {a} * 2",
    "{x} = {a} + {b}",
    "{x} = {a}.clone()",
    "{x} = {a}.flip(1)",
    "{x} = {a}.mT.contiguous().mT",
    "{x} = {a}[:, order]",
    "{x} = {a}[:, :1].expand_as({b})",
    "{x} = {a} - {b}.sum(1, keepdim=True)",
    "{x} = torch.cat([{a}[:, 1:], {b}[:, :1]], 1)",
    "{x} = {a}.index_copy(1, slots, new)",
    "{x} = ({a} @ {b}.mT / 8).softmax(-1) @ {a}",
    "{x} = (new @ {a}.mT / 8).softmax(-1) @ {b}[:, order] + {a}",
    "{x} = serving.flash_attn_with_kvcache(paged({a}), paged({b}), paged({a}))[0].transpose(0, 1)",
    "new = {a}[:, 2:3] * 0.5",
    "new = {a}[:, 3:4].clone()",
    "slots = (slots + 1) % 5",
]
WRITES = [
    "{cache}.index_copy_(1, slots, new)",
    "{cache}[:, slots] = new + 1",
    "{cache}[:, 3:4] = new",
    "{cache}[:, 1:] = {a}[:, :-1].clone()",
    "{cache}.copy_({a} + 1)",
    "{cache}.scatter_(1, slots.expand_as(new), new)",
    "serving.reshape_and_cache_flash(*paged(new), *paged(-new), *map(paged, pool), slots)",
    "serving.copy_blocks([{cache}.transpose(0, 1)], [other[:, :, 0].T], order[None, :2])",
    "{cache}.mul_(0.5)",
    "{cache}[0].zero_()",
    "new.add_(1)",
    "slots.add_(2).remainder_(5)",
]


@st.composite
def sources(draw):
    def pick(options):
        return draw(st.sampled_from(options))

    random, names = torch.Generator().manual_seed(0), []
    shapes = {"pool": (2, 2, 5, 8), "other": (2, 5, 8), "new": (2, 1, 8)}
    inputs = {name: torch.randn(shape, generator=random) for name, shape in shapes.items()}
    sharing = pick(["none", "none", "offset", "gaps", "inputs"])
    larger = torch.randn(2, 2, 2, 5, 8, generator=random)
    inputs["pool"] = {"offset": larger[1], "gaps": larger[:, 1]}.get(sharing, inputs["pool"])
    if sharing == "inputs":
        inputs["other"] = inputs["pool"][1]
    inputs |= {"slots": torch.tensor([3]), "order": torch.tensor([3, 0, 4, 3, 1])}
    source = Source(inputs=inputs, dynamic=sharing != "inputs" and pick([False, False, True]))
    source.lines.append("def paged(x): return x.transpose(0, 1)[None]")
    for n in range(pick([6, 8, 10, 12])):
        line, known = pick(pick([READS, WRITES])), VIEWS + 2 * names
        source.lines.append(line.format(x=f"x{n}", a=pick(known), b=pick(known), cache=pick(VIEWS)))
        names += [f"x{n}"] if line.startswith("{x}") else []
    # Used last, so that Inductor would like to compute them last.
    results = [pick([f"{name} + {pick(VIEWS)}", name]) for name in names]
    source.lines.append(f"out = [{', '.join([*results, pick([*VIEWS[:2], 'new', 'new + 1'])])}]")
    return source


@batches(long=4)
def test_any_order_gives_eagers_results(batch, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")

    @examples(6, 50)
    @given(sources())
    def check(source):
        torch.compiler.reset()
        settings = {"backend": "attnfuse", "dynamic": source.dynamic}
        agree(source.function(), *source.inputs.values(), **settings)

    check()
