"""How large a program may be. Past these a site is declined, and a direct call is refused."""

from attnfuse.errors import ProgramError

LIMITS = {
    "head size": 1024,
    "score products": 8,
    "operands": 48,
    "tensor rank": 12,
    "axes": 24,
    "program nodes": 1000,
    "program characters": 65536,
}


def check(what: str, amount: int) -> None:
    if amount > LIMITS[what]:
        raise ProgramError(f"{what}: {amount} is past the limit of {LIMITS[what]}")
