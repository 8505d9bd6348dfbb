"""What Triton's JIT keeps to itself."""

from collections.abc import Mapping, Sequence
from typing import Any

import triton


def specialisation(kernel: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> str:
    """Two launches share a binary if this is the same for both. Nothing is compiled."""
    bind = kernel.device_caches[triton.runtime.driver.active.get_current_device()][-1]
    return f"{kernel.fn.__name__} {bind(*arguments, **options)[1:]}"
