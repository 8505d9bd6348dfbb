"""Sizes as ints or sympy expressions, and what can be proved of them."""

from collections.abc import Iterable
from typing import Any

import sympy

from attnfuse.compat import symints
from attnfuse.passes.capture.trace import Value
from attnfuse.passes.reasons import Decline, Reason

Size = Any  # an int, or an expanded sympy expression


def tidy(size: Size) -> Size:
    if isinstance(size, int):
        return size
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def _is_polynomial(size: Size) -> bool:
    if isinstance(size, int):
        return True
    whole = all(number.is_Integer for number in size.atoms(sympy.Number))
    return whole and all(power.exp.is_nonnegative for power in size.atoms(sympy.Pow))


class Sizes:
    def __init__(self, fake_mode: Any) -> None:
        self._env = symints.environment(fake_mode)
        self._fixed = symints.fixed_by_guards(self._env)
        self.may_guard = symints.may_guard(self._env)
        self._shapes: dict[Value, tuple[Size, ...]] = {}
        self._proofs: dict[Size, bool] = {}
        self._quotients: dict[tuple[Size, Size], Size | None] = {}

    def of(self, number: Any) -> Size:
        size = symints.symbolic(number)
        if isinstance(size, int):
            return size
        return tidy(symints.with_exact_quotients(size.xreplace(self._fixed)))

    def shape(self, value: Value) -> tuple[Size, ...]:
        """A size that is 1 is always the int 1, since broadcasting turns on it."""
        if value not in self._shapes:
            self._shapes[value] = tuple(
                1 if self.same(s, 1) else s for s in map(self.of, value.sizes)
            )
        return self._shapes[value]

    def example(self, size: Size) -> int | None:
        return size if isinstance(size, int) else symints.example_of(self._env, size)

    def examples(self, numbers: Iterable[Any]) -> tuple[int, ...]:
        """As in the call being compiled, with a stand-in for what depends on tensors' contents."""
        sizes = map(self.of, numbers)
        return tuple(s if isinstance(s, int) else symints.guess(self._env, s) for s in sizes)

    def symint(self, size: Size) -> Any:
        return size if isinstance(size, int) else symints.to_symint(self._env, size)

    def same(self, left: Size, right: Size) -> bool:
        """Equal sizes can be spelled differently; a guard then keeps them equal."""
        gap = tidy(left - right)
        if isinstance(gap, int):
            return gap == 0
        return self.example(gap) == 0 and symints.guard(self._env, sympy.Eq(left, right))

    def never_negative(self, size: Size) -> bool:
        size = tidy(size)
        if isinstance(size, int):
            return size >= 0
        if size not in self._proofs:
            plausible = (self.example(size) or 0) >= 0
            self._proofs[size] = plausible and symints.always(self._env, sympy.Ge(size, 0))
        return self._proofs[size]

    def is_negative(self, size: Size) -> bool:
        """Decided by a guard where it has to be."""
        size = tidy(size)
        if self.never_negative(size) or isinstance(size, int):
            return isinstance(size, int) and size < 0
        if self.example(size) is None:
            raise Decline(Reason.DATA_DEPENDENT_SLICE)
        return symints.guard(self._env, sympy.Lt(size, 0))

    def is_positive(self, size: Size) -> bool:
        """Decided by a guard where it has to be; false if a tensor's contents decide it."""
        known = self.never_negative(size - 1)
        return known or (self.example(size) is not None and not self.is_negative(size - 1))

    def quotient(self, size: Size, divisor: Size) -> Size | None:
        """size / divisor, if that is whole for every value of the symbols."""
        if isinstance(size, int) and (isinstance(divisor, int) or size == 0):
            return 0 if size == 0 else size // divisor if size % divisor == 0 else None
        if (size, divisor) not in self._quotients:
            ratio = sympy.sympify(size) / divisor
            ratio = tidy(sympy.cancel(ratio) if ratio.has(sympy.Add) else ratio)
            self._quotients[size, divisor] = ratio if _is_polynomial(ratio) else None
        return self._quotients[size, divisor]
