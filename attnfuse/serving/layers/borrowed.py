"""A tensor that a layer uses and its model owns, such as the sinks."""

from dataclasses import dataclass

from torch import Tensor

from attnfuse.compat.owners import home_of
from attnfuse.serving.checks import invalid


@dataclass(eq=False)
class Borrowed:
    """Follows the model's parameter or buffer when `to_empty`, `assign=True` or an assignment
    replaces it. Registering it in the layer too would give it a second name in the state dict."""

    table: dict[str, Tensor]  # the owner's parameters or buffers, once the owner is known
    name: str
    has_owner: bool

    @staticmethod
    def of(tensor: Tensor) -> "Borrowed":
        borrowed = Borrowed({"given": tensor}, "given", has_owner=False)
        borrowed.find_owner()
        return borrowed

    def find_owner(self) -> None:
        if not self.has_owner and (home := home_of(self.get())) is not None:
            (self.table, self.name), self.has_owner = home, True

    def get(self) -> Tensor:
        if self.name not in self.table:
            raise invalid(self.name, "is no longer a parameter or buffer of its module")
        return self.table[self.name]
