"""ATen's CUDA kernels, replaced by the CPU's on the same memory.

What a CUDA kernel would refuse is refused: mixed devices, and waiting during a capture.
"""

import warnings
from collections import Counter
from functools import cache, partial

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.simulated_gpu import fused_attention, graphs
from tests.simulated_gpu.memory import on_host

calls = Counter()  # by the operator's name

# These launch no kernel, so PyTorch's own run.
_KEPT = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "is_pinned", "record_stream"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("_fused_sdp_choice", "_has_compatible_shallow_copy_type"),
}
# The host reads a number or a size back from the device.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique2", "unique_consecutive", "unique_dim"),
}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_libraries = []  # a registration ends with its library


def install():
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    for full_name in {*registered, "aten::copy_"}:
        namespace, _, own_name = full_name.partition("::")
        name, _, overload = own_name.partition(".")
        if namespace == "aten" and name not in _KEPT:
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                library.impl(own_name, partial(_run, op, name), "CUDA", allow_override=True)


def _run(op, name, /, *args, **kwargs):
    calls[name] += 1
    named = dict(zip((formal.name for formal in op._schema.arguments), args)) | kwargs
    tensors = _tensors(named)
    devices = {tensor.device for tensor in tensors if tensor.ndim or tensor.is_cuda}
    if len(devices) > 1 and name not in {"copy_", *_INDEXING}:
        raise RuntimeError(f"Expected all tensors to be on the same device ({op})")
    if graphs.is_capturing() and _waits(name, named):
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({op})")
    formals = [x for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
    written = _tensors([named.get(formal.name) for formal in formals])
    with (
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
        torch._C._DisableTorchDispatch(),
    ):
        aliases = {id(tensor): on_host(tensor) for tensor in tensors}
        on_cpu = tree_map(partial(_for_the_cpu, aliases), (args, kwargs))
        targets = {id(aliases[id(tensor)]): tensor for tensor in written}
        call = partial(_cpu_kernel, op, name)
        if graphs.is_capturing():
            return _captured(call, on_cpu, targets)
        found = call(*on_cpu)
        results = tree_map_only(torch.Tensor, partial(_place_for, targets), found)
        _deliver(tree_map_only(torch.Tensor, on_host, results), found)
        return results


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _waits(name, named):
    if name == "copy_":
        return named["self"].is_cuda != named["src"].is_cuda and not named.get("non_blocking")
    if name in _INDEXING:  # one number is put under a mask by `masked_fill_`
        has_mask = any(index.dtype == torch.bool for index in _tensors(named["indices"]))
        return has_mask and (name == "index" or named["values"].numel() > 1)
    return name in _WAITING


def _for_the_cpu(aliases, value):
    if isinstance(value, torch.Tensor):
        return aliases[id(value)]
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return _generator(value.initial_seed()) if isinstance(value, torch.Generator) else value


@cache
def _generator(seed):
    """It stands in for the device's, and leaves the CPU's default generator alone."""
    return torch.Generator().manual_seed(seed)


def _cpu_kernel(op, name, args, kwargs):
    if name in fused_attention.KERNELS:
        return fused_attention.run(op, name, args, kwargs)
    # Only CUDA's softmax changes the dtype on the way.
    if name in ("_softmax", "_log_softmax") and args[2]:
        return op(args[0].float(), args[1], False)
    if name.endswith("softmax_backward_data"):
        return op(*args[:3], args[0].dtype).to(args[3])
    # A wrapped number arrives as a Python number, which another overload takes.
    formals = zip(op._schema.arguments, args)
    has_number = any(str(f.type) == "Tensor" and isinstance(x, int | float) for f, x in formals)
    return (op.overloadpacket if has_number else op)(*args, **kwargs)


def _place_for(targets, result):
    """The tensor on the device that gets a result of the CPU's kernel."""
    if (target := targets.get(id(result))) is not None:
        return target if target.shape == result.shape else target.resize_(result.shape)
    return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="cuda")


def _deliver(places, results):
    for place, result in zip(_tensors(places), _tensors(results), strict=True):
        if place.data_ptr() != result.data_ptr():
            place.copy_(result)


def _captured(call, on_cpu, targets):
    """The inputs hold anything now, so the results' shapes come from a call on harmless numbers."""
    originals = {}

    def harmless(fill, tensor):
        made = torch.full_like(tensor, fill)
        originals[id(made)] = tensor
        return made

    try:
        found = call(*tree_map_only(torch.Tensor, partial(harmless, 0), on_cpu))
    except RuntimeError:  # a division or an assertion
        found = call(*tree_map_only(torch.Tensor, partial(harmless, 1), on_cpu))
    targets = {made: targets.get(id(tensor)) for made, tensor in originals.items()}
    results = tree_map_only(torch.Tensor, partial(_place_for, targets), found)
    places = tree_map_only(torch.Tensor, on_host, results)
    graphs.record(lambda: _deliver(places, call(*on_cpu)))
    return results
