"""Why something is left as it is."""


class Decline(Exception):
    """A rewrite cannot be proved safe. `advice` says what the user could change."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.reason, self.advice = reason, advice


class Trivial(Decline):
    """There is nothing to gain, so strict mode lets it pass."""
