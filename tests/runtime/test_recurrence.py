"""The recurrence and flash-linear-attention's functions, against plain formulas in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from attnfuse import serving
from attnfuse.ir.recurrence import Mode, Sequences
from attnfuse.runtime.recurrence import carried


def dense(q, k, v, gate, state, mode):
    """The states are a first key and a last query."""
    if mode.reverse:  # the gate then follows its token
        later = F.pad(gate.flip(1), (0, 0, 1, 0))
        flipped = (x.flip(1) for x in (q, k, v))
        out, final = dense(*flipped, later[:, :-1], state, mode._replace(reverse=False))
        return out.flip(1), final * later[:, -1].exp().unsqueeze(1 if mode.gates_values else 2)
    level, position = gate.cumsum(1), torch.arange(q.shape[1])
    is_hidden = (position + mode.strict > position[:, None])[..., None]
    decay = (level[:, :, None] - level[:, None]).masked_fill(is_hidden, -torch.inf).exp()
    whole, rest = level[:, -1].exp(), (level[:, -1:] - level).exp()
    if mode.gates_values:
        out = ((q @ k.mT)[..., None] * decay * v[:, None]).sum(2) + (q @ state) * level.exp()
        return out, state * whole[:, None] + k.mT @ (v * rest)
    weights, carry = (q[:, :, None] * k[:, None] * decay).sum(-1), (q * level.exp()) @ state
    if mode.solves:
        v = torch.linalg.solve_triangular(weights, v - carry, upper=False, unitriangular=True)
    return v if mode.solves else weights @ v + carry, state * whole[..., None] + (k * rest).mT @ v


def inputs(tokens, keys, values, gates, batch=2):
    q, k = F.normalize(torch.randn(2, batch, tokens, keys), dim=-1) * 0.7
    gate = F.logsigmoid(torch.randn(batch, tokens, gates) + 3)
    return [q, k, torch.randn(batch, tokens, values), gate, torch.randn(batch, keys, values)]


def with_gradients(function, args, order=1):
    leaves = [x.detach().requires_grad_() for x in args]
    results = found = function(*leaves)
    for n in range(order):
        loss = sum(x.sin().sum() for x in found)
        found = torch.autograd.grad(loss, leaves, create_graph=n + 1 < order)
    return [x.detach().cpu() for x in (*results, *found)]


def assert_near(found, exact, tolerance=2e-5):
    for ours, true in zip(found, exact, strict=True):
        assert ours.shape == true.shape and (ours - true).norm() <= tolerance * true.norm()


def check(args, mode, device="cpu", order=1):
    found = with_gradients(
        lambda *x: carried(Sequences(*x), mode)[:2], [x.to(device) for x in args], order
    )
    assert_near(
        found, with_gradients(lambda *x: dense(*x, mode), [x.double() for x in args], order)
    )


MODES = [
    Mode(reverse, *rest)
    for reverse in (False, True)
    for rest in ((), (True,), (True, True), (False, False, True))
]


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("by_feature", [False, True])
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: "".join(str(int(x)) for x in mode))
def test_each_mode_and_its_derivatives(mode, by_feature, order):
    gates = 1 if not by_feature else 70 if mode.gates_values else 19
    check(inputs(131, 19, 70, gates), mode, order=order)


@pytest.mark.parametrize("gates", [1, 5])
def test_the_delta_rule_trains_on_each_kernel(gates, kernel, device):
    check(inputs(67 if gates == 1 else 9, 5, 6, gates, batch=1), Mode(False, True, True), device)


def test_a_decay_near_one_does_not_drift():
    ones, gate = torch.ones(1, 20000, 1), torch.full((1, 20000, 1), -3e-5)
    out = carried(Sequences(ones, ones, ones * 0, gate, torch.ones(1, 1, 1)), Mode()).out
    torch.testing.assert_close(out, gate.double().cumsum(1).exp().float(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("gates", [0, 1, 8])
def test_a_long_sum_is_as_exact_as_a_matrix_product(gates):
    q, k, v, gate, _ = inputs(16384, 8, 8, max(gates, 1), batch=1)
    out = carried(Sequences(q, k, v, gate * 1e-4 if gates else None, None), Mode()).out[:, -64:]
    level = gate.double().cumsum(1) * 1e-4 * bool(gates)
    terms = (k * (-level).exp())[..., None] * v[:, :, None]
    exact = ((q * level.exp())[..., None] * terms.cumsum(1))[:, -64:].sum(2)
    assert (out - exact).norm() < 6e-7 * exact.norm()


@pytest.mark.parametrize("mode", [MODES[2], MODES[4], MODES[7]], ids=str)
def test_a_long_sequence_trains(mode):
    check(inputs(1100, 3, 3, 3, batch=1), mode)


def test_a_closed_gate_forgets_everything():
    q, k, v, gate, state = inputs(40, 8, 8, 1)
    gate[:, 20] = -torch.inf
    whole = carried(Sequences(q, k, v, gate, state), Mode()).out
    rest = carried(Sequences(*(x[:, 20:] for x in (q, k, v, gate)), None), Mode()).out
    assert torch.equal(whole[:, 20:], rest)


def token_by_token(q, k, v, g, beta, state):
    q, k = (x.repeat_interleave(v.shape[2] // q.shape[2], 2) for x in (q, k))
    outs = []
    for t in range(q.shape[1]):
        state, value = state * g[:, t].exp().view(*state.shape[:2], -1, 1), v[:, t]
        if beta is not None:
            value = beta[:, t, :, None] * (value - (k[:, t, :, :, None] * state).sum(-2))
        state = state + k[:, t, :, :, None] * value[:, :, None]
        outs.append((q[:, t, :, :, None] * state).sum(-2) / q.shape[-1] ** 0.5)
    return torch.stack(outs, 1), state


FUNCTIONS = [
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "chunk_gla",
    "chunk_simple_gla",
]


def arguments(name, batch, sequences):
    q, k = F.normalize(torch.randn(2, batch, 20, 2, 8), dim=-1)
    g = -torch.rand(batch, 20, 4, *[8] * (name == "chunk_gla"))
    beta = [torch.rand(batch, 20, 4)] * ("delta" in name)
    return [q, k, torch.randn(batch, 20, 4, 6), g, torch.randn(sequences, 4, 8, 6), *beta]


@pytest.mark.parametrize("starts", [None, [0, 7, 8, 20]])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_flash_linear_attentions_functions(name, starts):
    def ours(q, k, v, g, state, *beta):
        options = {"initial_state": state, "cu_seqlens": starts and torch.tensor(starts)}
        return getattr(serving, name)(
            q, k, v, g, **dict(zip(["beta"], beta)), output_final_state=True, **options
        )

    def plain(q, k, v, g, state, beta=None):
        pieces = [slice(*pair) for pair in itertools.pairwise(starts or [0, 20])]
        parts = [
            token_by_token(*(x if x is None else x[:, piece] for x in (q, k, v, g, beta)), own)
            for piece, own in zip(pieces, state.chunk(len(pieces)))
        ]
        return [torch.cat(each, dim) for each, dim in zip(zip(*parts), (1, 0))]

    args = arguments(name, *((1, 3) if starts else (2, 2)))
    assert_near(with_gradients(ours, args), with_gradients(plain, [x.double() for x in args]))


def test_they_compile_whole_and_keep_their_dtypes():
    q, k, v, g, _, beta = (x.bfloat16() for x in arguments("delta", 2, 2))
    run = torch.compile(
        serving.chunk_gated_delta_rule, backend="aot_eager", fullgraph=True, dynamic=True
    )
    out, state = run(q, k, v, g, beta, output_final_state=True, state_v_first=True)
    assert (out.dtype, state.dtype, state.shape) == (torch.bfloat16, torch.float32, (2, 4, 6, 8))
    assert torch.equal(out, serving.chunk_gated_delta_rule(q, k, v, g, beta)[0])


@pytest.mark.parametrize(
    "name, value",
    [("cu_seqlens", torch.tensor([0, 30])), ("initial_state", torch.ones(3)), ("head_first", True)],
)
def test_bad_input_is_named(name, value):
    q, k, v, g, _, beta = arguments("delta", 1, 1)
    with pytest.raises(ValueError, match=name):
        serving.chunk_gated_delta_rule(q, k, v, g, beta, **{name: value})
