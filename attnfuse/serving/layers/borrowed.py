"""A tensor that a layer uses and its model owns, such as the sinks."""

from torch import Tensor

from attnfuse.compat.modules import home_of
from attnfuse.serving.checks import invalid


class Borrowed:
    """Follows the model's parameter or buffer when `to_empty`, `assign=True` or an assignment
    replaces it. Registering it in the layer too would give it a second name in the state dict."""

    def __init__(self, tensor: Tensor) -> None:
        self.table, self.name = {"given": tensor}, "given"
        self.has_owner = False
        self.find_owner()

    def find_owner(self) -> None:
        if not self.has_owner and (home := home_of(self.get())) is not None:
            (self.table, self.name), self.has_owner = home, True

    def get(self) -> Tensor:
        if self.name not in self.table:
            raise invalid(self.name, "is no longer a parameter or buffer of its module")
        return self.table[self.name]
