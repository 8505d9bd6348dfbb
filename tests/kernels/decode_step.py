"""One step of paged decoding, an update and then attention, on tensors that stay in place."""

import torch

from attnfuse.ir import text
from attnfuse.ir.build import axis, param
from attnfuse.ir.expr import apply
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Store, Update
from attnfuse.runtime import ops
from tests.kernels import programs
from tests.kernels.programs import BF16, Shape, b, h, operands, reader

PAGE, HEADS, SIZE, KEYS = 16, 2, 128, 600


class DecodeStep:
    """Its sequences own the last pages of the pools. The others are never touched."""

    PAGES_BEYOND_32_BITS = 2**31 // (PAGE * HEADS * SIZE) + 200

    def __init__(self, device, pages):
        self._n = Shape(1, KEYS, batch=2, heads=HEADS, size=SIZE, dtype=BF16)
        self._case = case = programs.paged(self._n, PAGE)  # the same cache, small and on the host
        self._first = pages - len(case.tensors["k"])
        self._ints = [*case.ints[:-1], pages]
        self._pools = {
            x: torch.empty(pages, PAGE, HEADS, SIZE, dtype=BF16, device=device) for x in "kv"
        }
        for name, pool in self._pools.items():
            pool[self._first :] = case.tensors[name]
        self._query = case.tensors["q"].to(device, copy=True)
        self._new = {f"new_{x}": self._query.new_empty(2, HEADS, SIZE) for x in "kv"}
        self.table = case.tensors["table"].to(device) + self._first
        self.slots = torch.empty(2, dtype=torch.int64, device=device)
        self._position = KEYS
        self.advance()

    def advance(self):
        """New queries, and new keys and values for other slots."""
        host = self._case.tensors
        self._position -= PAGE + 1
        page, offset = host["table"][:, self._position // PAGE].long(), self._position % PAGE
        self.slots.copy_((page + self._first) * PAGE + offset)
        self._query.copy_(host["q"].copy_(self._n.randn(*host["q"].shape)))
        # Keys along the queries take most of the weight, so a lost write would show.
        new = {"k": host["q"][:, :: self._n.group, 0], "v": self._n.randn(2, HEADS, SIZE)}
        for name, tensor in new.items():
            host[name][page, offset] = tensor
            self._new[f"new_{name}"].copy_(tensor)

    def __call__(self):
        pools, sources = list(self._pools.values()), [*self._new.values(), self.slots]
        ops.kv_update(self._update(), pools, sources, self._ints)
        tensors = [self._query, *pools, self.table]
        return ops.attention_with_stats(text.dumps(self._case.site), tensors, self._ints, None)[0]

    def expected(self):
        """The exact result, and eager's."""
        return self._case.dense(**self._case.doubled()), self._case.dense(**self._case.tensors)

    def _update(self):
        tensors = self._pools | self._new | {"slots": self.slots}
        at, x = reader(tensors), axis("x", SIZE)
        slot = apply(Op.CHECKED, at("slots", b), param(5) * PAGE)
        stores = tuple(
            Store((b, h, x), at(name, slot // PAGE, slot % PAGE, h, x), at(f"new_{name}", b, h, x))
            for name in "kv"
        )
        return text.dumps(Update(tuple(operands(tensors).values()), stores))
