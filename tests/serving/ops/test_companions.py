"""The companion ops against their formulas in float64."""

import math

import pytest
import torch
from torch.testing import assert_close

from attnfuse import serving
from tests.serving.oracle import BF16, E4M3, E5M2, F32, bits, quantized, rotated


def gelu_tanh(x):
    return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("pairs", [8, 3])
def test_rotary_embedding_turns_slices_of_qkv(dtype, neox, pairs):
    qkv, angles = torch.randn(2, 5, 7, 16).to(dtype), torch.randn(30, pairs)
    positions, cache = torch.randint(30, (2, 5)), torch.cat([angles.cos(), angles.sin()], 1)
    at, expected = angles[positions.flatten()], qkv.flatten(0, 1).clone()
    expected[:, :5] = rotated(expected[:, :5], at.cos(), at.sin(), neox)
    serving.rotary_embedding(positions, qkv[:, :, :3].flatten(2), qkv[:, :, 3:4], 16, cache, neox)
    serving.rotary_embedding(positions, qkv[:, :, 4:5], None, 16, cache, neox)
    assert_close(qkv.flatten(0, 1), expected)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_rms_norms(dtype):
    x, residual, weight = (torch.randn(shape).to(dtype) for shape in ((4, 24), (4, 24), (24,)))

    def expected(x):
        x = x.double()
        return (x / (x.square().mean(1, keepdim=True) + 0.1).sqrt() * weight).to(dtype)

    assert_close(serving.rms_norm(x, weight, 0.1), expected(x))
    total = x + residual
    serving.fused_add_rms_norm(x, residual, weight, 0.1)
    assert torch.equal(residual, total)
    assert_close(x, expected(total))


@pytest.mark.parametrize(
    ("op", "formula"),
    [
        (serving.silu_and_mul, lambda x: x / (1 + (-x).exp())),
        (serving.gelu_and_mul, lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf())),
        (serving.gelu_tanh_and_mul, gelu_tanh),
    ],
)
def test_gated_activations(op, formula):
    x, out = torch.randn(3, 7, 20) * 2, torch.empty(3, 7, 10)
    op(out, x)
    assert_close(out, (formula(x[..., :10].double()) * x[..., 10:]).float())


def test_plain_activations():
    x, out = torch.randn(5, 30) * 2, torch.empty(5, 30)
    assert_close(serving.gelu_new(x), gelu_tanh(x.double()).float())
    assert_close(serving.gelu_fast(x), gelu_tanh(x.double()).float())
    serving.gelu_quick(out, x)
    assert_close(out, (x / (1 + (-1.702 * x.double()).exp())).float())


def test_a_static_scale_saturates():
    x, scale, out = torch.randn(4, 32) * 3e4, torch.tensor(0.5), torch.empty(4, 32, dtype=E5M2)
    found, same = serving.scaled_fp8_quant(x, scale)
    assert same is scale and torch.equal(bits(found), bits(quantized(x, 0.5, E4M3)))
    assert serving.scaled_fp8_quant(x, scale, output=out)[0] is out
    assert torch.equal(bits(out), bits(quantized(x, 0.5, E5M2)))


def test_dynamic_scales():
    x = torch.randn(4, 32)
    found, scale = serving.scaled_fp8_quant(x, num_token_padding=9)
    assert found.shape == (9, 32)
    assert_close(scale, x.abs().max().view(1) / 448)
    assert torch.equal(bits(found[:4]), bits(quantized(x, scale, E4M3)))
    x[1], x[2] = 0.0, x[2] * 100
    found, scale = serving.scaled_fp8_quant(x, None, None, torch.tensor([9.0]), True)
    expected = (x.abs().amax(1, keepdim=True).clamp(max=9) / 448).clamp(min=1 / 448 / 512)
    assert torch.equal(scale, expected)
    assert torch.equal(bits(found), bits(quantized(x, expected, E4M3)))
    assert not serving.scaled_fp8_quant(torch.zeros(2, 3))[0].float().any()
