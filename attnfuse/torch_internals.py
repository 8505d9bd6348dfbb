"""Every private PyTorch API that attnfuse uses, so that an upgrade has one file to check."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

real_tensors = _disable_current_modes
assert_on_device = torch._assert_async


@contextmanager
def autograd_inside_an_op() -> Iterator[None]:
    """An op's implementation runs below autograd; this switches it back on."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield
