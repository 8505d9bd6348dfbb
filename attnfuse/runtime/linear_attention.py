"""flash-linear-attention's functions. Tensors are [batch, tokens, heads, features]."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse.ir.program import FLOAT_DTYPES
from attnfuse.ir.recurrence import Mode, Sequences
from attnfuse.runtime.recurrence import carried

Result = tuple[Tensor, Tensor | None]  # the output, and the final state if it is asked for


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> Result:
    """Linear attention with a decay exp(g) for each feature of the keys."""
    _require_shape("g", g, (*v.shape[:-1], k.shape[-1]))
    starts = cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu
    return _attend(
        q, k, v, g, None, scale, initial_state, output_final_state, state_v_first, starts
    )


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> Result:
    """Linear attention with a decay exp(g) for each token, or exp(g_gamma) for each head."""
    if g is not None and g_gamma is not None:
        raise ValueError("attnfuse: pass g or g_gamma, and not both")
    _require_shape("g", g, v.shape[:-1])
    _require_shape("g_gamma", g_gamma, v.shape[2:-1])
    g = g if g_gamma is None else g_gamma.expand(v.shape[:-1])
    gate = None if g is None else g[..., None]
    starts = cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu
    return _attend(
        q, k, v, gate, None, scale, initial_state, output_final_state, state_v_first, starts
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **unused: Any,
) -> Result:
    """The delta rule: each token stores beta times what the decayed state lacks of its value."""
    for name, given in {"gv": gv, **unused}.items():
        if name in ("gv", "cp_context", "head_first", "transpose_state_layout") and _is_set(given):
            raise ValueError(f"attnfuse: {name} is not supported")
    for name, x in (("g", g), ("beta", beta)):
        _require_shape(name, x, v.shape[:-1])
    _require_shape("gk", gk, (*v.shape[:-1], k.shape[-1]))
    if use_gate_in_kernel:
        if g is None or A_log is None:
            raise ValueError("attnfuse: use_gate_in_kernel needs g and A_log")
        g = -A_log.float().exp() * F.softplus(g.float() + (0.0 if dt_bias is None else dt_bias))
    gate = gk if g is None else g.float()[..., None] + (0.0 if gk is None else gk)
    beta = v.new_ones(v.shape[:-1]) if beta is None else beta
    if use_beta_sigmoid_in_kernel:
        beta = beta.float().sigmoid() * (2.0 if allow_neg_eigval else 1.0)
    states = initial_state, output_final_state, state_v_first
    return _attend(q, k, v, gate, beta, scale, *states, cu_seqlens, use_qk_l2norm_in_kernel)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    **others: Any,
) -> Result:
    """The same, with the arguments in another order."""
    return fused_recurrent_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta=beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu,
        cp_context=cp_context,
        **others,
    )


def _is_set(option: Any) -> bool:
    return option is not None and option is not False


def _require_shape(name: str, x: Tensor | None, shape: Any) -> None:
    if x is not None and tuple(x.shape) != tuple(shape):
        raise ValueError(f"attnfuse: {name} must have the shape {list(shape)}, not {list(x.shape)}")


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    state: Tensor | None,
    wants_state: bool,
    state_v_first: bool,
    starts: Tensor | None,
    normalises: bool = False,
) -> Result:
    if q.ndim != 4 or v.ndim != 4 or q.shape[:2] != v.shape[:2] or v.shape[2] % q.shape[2]:
        raise ValueError("attnfuse: v must have q's batch and tokens, and a multiple of its heads")
    _require_shape("k", k, q.shape)
    if not {q.dtype, k.dtype, v.dtype} <= set(FLOAT_DTYPES):
        raise ValueError("attnfuse: q, k and v must be float32, bfloat16 or float16")
    batch, tokens, heads, width = v.shape
    bounds = [0, tokens] if starts is None else _bounds(starts, batch, tokens)
    features = (width, q.shape[-1]) if state_v_first else (q.shape[-1], width)
    _require_shape("initial_state", state, (batch * (len(bounds) - 1), heads, *features))
    state = state if state is None else (state.mT if state_v_first else state).float()

    def by_head(x: Tensor, factor: Tensor | None = None) -> Tensor:
        """[batch * heads, tokens, features]. With the factor first, one pass makes that layout."""
        x = x.transpose(1, 2)
        x = x.float() if factor is None else factor.transpose(1, 2).contiguous() * x
        return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1, -1).flatten(0, 2)

    def length_one(x: Tensor) -> Tensor:
        if not normalises:
            return x.new_ones((*x.shape[:-1], 1), dtype=torch.float32)
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        return (norm.square() + 1e-6).rsqrt()

    queries = by_head(q, length_one(q) * (q.shape[-1] ** -0.5 if scale is None else scale))
    keys, strength = by_head(k, length_one(k)), None if beta is None else beta.float()[..., None]
    values, gates = by_head(v, strength), None if gate is None else by_head(gate)
    probes = None if strength is None else keys * by_head(strength)
    outs, finals = [], []
    for n, (first, stop) in enumerate(pairwise(bounds)):
        own = None if state is None else state[n * batch : (n + 1) * batch].flatten(0, 1)
        parts: Any = (x if x is None else x[:, first:stop] for x in (queries, keys, values, gates))
        inputs = Sequences(*parts, own)  # type: ignore[call-arg]
        if probes is not None:
            system = inputs._replace(q=probes[:, first:stop])
            inputs = inputs._replace(v=carried(system, Mode(strict=True, solves=True)).out)
        found = carried(inputs, Mode())
        outs.append(found.out)
        finals.append(found.state)
    out, final = (x[0] if len(x) == 1 else torch.cat(x, dim) for x, dim in ((outs, 1), (finals, 0)))
    out = out.unflatten(0, (batch, heads)).transpose(1, 2).to(v.dtype).contiguous()
    final = (final.mT.contiguous() if state_v_first else final).unflatten(0, (-1, heads))
    return out, final if wants_state else None


def _bounds(starts: Tensor, batch: int, tokens: int) -> list[int]:
    bounds = starts.tolist() if starts.ndim == 1 else []
    if batch != 1:
        raise ValueError(f"attnfuse: with cu_seqlens the batch size must be 1, not {batch}")
    if len(bounds) < 2 or bounds != sorted(bounds) or (bounds[0], bounds[-1]) != (0, tokens):
        raise ValueError(f"attnfuse: cu_seqlens must rise from 0 to the {tokens} tokens")
    return bounds
