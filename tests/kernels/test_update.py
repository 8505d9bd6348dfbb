"""Every lowering's cache writes against plain indexing, bit for bit."""

import math

import pytest
import torch

from attnfuse.errors import IndexOutOfRange
from attnfuse.ir import text
from attnfuse.ir.build import axis, param
from attnfuse.ir.expr import TRUE, apply, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Store, Update
from attnfuse.runtime import ops
from tests.kernels.programs import BF16, E4M3, E5M2, F16, F32, Shape, move, operands, reader

SLOTS, HEADS = 200, 3
t, h = axis("t", param(0)), axis("h", HEADS)


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def pools(tokens, dtype=F32, size=16, value_size=11):
    n = Shape(dtype=dtype)
    return {
        "k_cache": n.randn(SLOTS, HEADS, size),
        "v_cache": n.randn(HEADS, value_size, SLOTS).permute(2, 0, 1),
        "k": n.randn(HEADS, tokens, size).transpose(0, 1),
        "v": n.randn(tokens, HEADS, value_size),
        "slots": torch.randperm(SLOTS, generator=n.random)[:tokens],
    }


def scatter(tensors, device, skip_negative=False):
    """The arguments of the op that writes K and V at their slots."""
    at, stores = reader(tensors), []
    when = at("slots", t) >= 0 if skip_negative else TRUE
    slot = apply(Op.CHECKED, where(when, at("slots", t), 0), SLOTS)
    for name in "kv":
        x = axis(f"{name}_feature", tensors[name].shape[-1])
        stores.append(Store((t, h, x), at(f"{name}_cache", slot, h, x), at(name, t, h, x), when))
    program = Update(tuple(operands(tensors).values()), tuple(stores))
    moved = [move(tensor, device) for tensor in tensors.values()]
    return text.dumps(program), moved[:2], moved[2:], [len(tensors["slots"])]


def check_scatter(tensors, device, skip_negative=False):
    call = scatter(tensors, device, skip_negative)
    ops.kv_update(*call)
    used = tensors["slots"] >= 0
    for name, cache in zip("kv", call[1]):
        tensors[f"{name}_cache"][tensors["slots"][used]] = tensors[name][used]
        assert torch.equal(bits(cache), bits(tensors[f"{name}_cache"]))


def copy(source, dtype, device, value=lambda x: x):
    tensors = {"target": torch.zeros(source.shape, dtype=dtype), "source": source}
    at = reader(tensors)
    store = Store((t,), at("target", t), value(at("source", t)))
    target = tensors["target"].to(device)
    program = text.dumps(Update(tuple(operands(tensors).values()), (store,)))
    ops.kv_update(program, [target], [source.to(device)], [len(source)])
    return target.cpu()


@pytest.mark.parametrize("tokens", [0, 1, 65])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_k_and_v_go_to_their_slots(device, tokens, dtype):
    check_scatter(pools(tokens, dtype), device)


def test_a_condition_skips_padding(device):
    tensors = pools(9)
    tensors["slots"][::2] = -1
    check_scatter(tensors, device, skip_negative=True)


@pytest.mark.parametrize("dtype", [BF16, F16, E4M3, E5M2], ids=str)
def test_casts_are_those_of_tensor_to(device, dtype):
    """Every value of the dtype's top byte, the ties between them, and the floats beside those."""
    exact = torch.arange(-128, 128, dtype=torch.int8)
    exact = (exact if dtype.itemsize == 1 else exact.short() * 256 + 1).view(dtype).float()
    exact = exact[exact.isfinite()].sort().values
    half_step = exact * torch.finfo(dtype).eps / 2
    ties = torch.cat([exact[1:] / 2 + exact[:-1] / 2, exact + half_step])
    beside = [torch.nextafter(ties, torch.tensor(side)) for side in (-math.inf, math.inf)]
    edges = torch.tensor([math.inf, math.nan, 0.0, 1e-45, 464, 465, 480, 61439, 61440, 65520, 1e30])
    source = torch.cat([exact, ties, *beside, edges, -edges])
    result, wanted = copy(source, dtype, device), source.to(dtype)
    numbers = ~wanted.float().isnan()
    assert torch.equal(result.float().isnan(), ~numbers)
    assert torch.equal(bits(result.float()[numbers]), bits(wanted.float()[numbers]))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_every_fp8_value_is_read(device, dtype):
    source = torch.arange(256, dtype=torch.uint8).view(dtype)
    result = copy(source, F32, device)
    torch.testing.assert_close(result, source.float(), rtol=0, atol=0, equal_nan=True)


def test_a_scale_is_folded_in(device):
    source = Shape(dtype=BF16).randn(3000)
    result = copy(source, E4M3, device, lambda x: x / 0.03)
    assert torch.equal(bits(result), bits((source.float() / torch.tensor([0.03])).to(E4M3)))


@pytest.mark.parametrize("dtype", [BF16, E4M3, torch.float64], ids=str)
def test_a_plain_copy_keeps_every_bit(device, dtype):
    source = torch.randint(256, (4096,), dtype=torch.uint8, generator=Shape().random)
    source[:8] = 255  # a NaN with a payload
    assert torch.equal(bits(copy(source.view(dtype), dtype, device)), source)


@pytest.mark.parametrize("slot", [-1, SLOTS, 2**32])
def test_a_slot_out_of_range_raises_before_any_write(device, slot):
    if device.type != "cpu":
        pytest.skip("a device-side assertion ends the process's use of the GPU")
    tensors = pools(65)
    tensors["slots"][-1] = slot
    call = scatter(tensors, device)
    with pytest.raises(IndexOutOfRange, match=f"index {slot} in slots .* size {SLOTS}"):
        ops.kv_update(*call)
    assert torch.equal(call[1][0], tensors["k_cache"])
    assert torch.equal(call[1][1], tensors["v_cache"])


def test_opcheck(device):
    torch.library.opcheck(ops.kv_update, scatter(pools(5), device))
