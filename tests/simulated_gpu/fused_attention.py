"""The fused attention kernels that only PyTorch's CUDA build has, as dense arithmetic on the CPU.

Results are laid out as each operator's meta function says. PyTorch has already chosen the kernel,
but the checks inside a kernel are not modelled, and neither is dropout.
"""

import itertools
import math

import torch
from torch.utils._pytree import tree_map_only

_SDPA = [f"_scaled_dot_product_{name}_attention" for name in ("flash", "efficient", "cudnn")]
_PACKED = ["_flash_attention_forward", "_flash_attention_backward"]
KERNELS = {*_SDPA, *(f"{name}_backward" for name in _SDPA), *_PACKED}


def run(op, name, args, kwargs):
    formals = op._schema.arguments
    call = {formal.name: formal.default_value for formal in formals}
    call |= dict(zip(call, args)) | kwargs
    if call["dropout_p"] or any(call.get(x) is not None for x in ("seqused_k", "block_table")):
        raise NotImplementedError(f"the simulator lacks dropout and caches in {name}")
    on_meta = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    results = tree_map_only(torch.Tensor, _unwritten, op(*on_meta[0], **on_meta[1]))
    inputs = [call["query"], call["key"], call["value"]]
    d_out = call.get("grad_out", call.get("grad_out_"))
    if name not in _PACKED:
        # Flash attention aligns a causal mask with the last key, and the others with the first.
        _attend(call, "flash" in name, inputs, d_out, results)
        return results
    queries, keys = (itertools.pairwise(call[f"cum_seq_{side}"].tolist()) for side in "qk")
    for rows, columns in zip(queries, keys):
        if rows[1] - rows[0] > call["max_q"] or columns[1] - columns[0] > call["max_k"]:
            raise RuntimeError("a sequence is longer than stated, which a GPU would not notice")
        sides = rows, columns, columns
        own_results = list(map(_sequence, results[: 1 if d_out is None else 3], sides))
        own_d_out = None if d_out is None else _sequence(d_out, rows)
        _attend(call, True, list(map(_sequence, inputs, sides)), own_d_out, own_results)
    return results


def _unwritten(meta):
    made = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="cpu")
    made.untyped_storage().fill_(255)
    return made


def _sequence(packed, ends):
    return packed[slice(*ends)].transpose(0, 1)[None]


def _attend(call, aligns_last, inputs, d_out, results):
    """Fills in the result, or with `d_out` the gradients. All are [batch, heads, length, size]."""
    q, k, v = (tensor.float() for tensor in inputs)
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scale = q.shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
    scores = q @ k.mT * scale
    if (bias := call.get("attn_bias")) is not None:
        scores += bias
    hidden = _hidden(call, aligns_last, *scores.shape[-2:])
    scores.masked_fill_(hidden, -math.inf)
    weights = scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0.0)
    if d_out is None:
        results[0].copy_(weights @ v)
        return
    d_weights = d_out.float() @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
    results[0].copy_(d_scores @ k * scale)
    for place, gradient in zip(results[1:], (d_scores.mT @ q * scale, weights.mT @ d_out.float())):
        place.copy_(gradient.unflatten(1, (-1, group)).sum(2))
    if len(results) > 3 and results[3] is not None:
        results[3].copy_(d_scores)


def _hidden(call, aligns_last, queries, keys):
    position = torch.arange(queries, device="cpu")[:, None] + (keys - queries) * aligns_last
    ahead = torch.arange(keys, device="cpu") - position
    left, right = (call.get(f"window_size_{side}") for side in ("left", "right"))
    right = 0 if call["is_causal"] else right
    left, right = (math.inf if reach in (None, -1) else reach for reach in (left, right))
    return (ahead > right) | (-ahead > left)
