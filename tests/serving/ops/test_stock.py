"""flash-attn's plain calls follow the choice of a kernel, and mean the same on either."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnfuse import serving
from attnfuse.runtime import lowerings
from tests import probes
from tests.kernels.programs import assert_accurate
from tests.serving.ops.test_flash_interface import with_gradients
from tests.serving.oracle import BF16, F32, F64, dense

FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


@pytest.fixture(autouse=True)
def as_on_a_gpu(default_preference, monkeypatch):
    """PyTorch's kernel is preferred, and a call that would reach its math kernel raises."""
    monkeypatch.setenv("ATTNFUSE_PREFER", "pytorch")
    with sdpa_kernel(FUSED):
        yield


def tensors(queries=9, keys=9, kv_heads=2, value_size=16):
    shapes = (queries, 4, 16), (keys, kv_heads, 16), (keys, kv_heads, value_size)
    return [torch.randn(2, *shape) for shape in shapes]


def whose(call):
    with probes.ops_run() as names:
        call()
    ours = any(name.startswith("attnfuse::ragged_attention") for name in names)
    assert ours != any("scaled_dot_product" in name for name in names)
    return "attnfuse" if ours else "pytorch"


def check(given, dtype=F32, **options):
    def ours(*qkv):
        return serving.flash_attn_func(*qkv, **options)

    def plain(*qkv):
        return torch.stack([dense(*x, **options)[0] for x in zip(*qkv)])

    found = with_gradients(ours, given, dtype)
    for results in zip(found, *(with_gradients(plain, given, x) for x in (F64, dtype))):
        assert_accurate(*results)
    return whose(lambda: ours(*given))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [(9, 9, True), (1, 9, True), (5, 9, False), (9, 5, False)]
)
def test_plain_calls_stay_on_pytorch(queries, keys, causal, dtype):
    assert check(tensors(queries, keys), dtype, causal=causal, softmax_scale=0.4) == "pytorch"


def test_the_packed_forms_do_too():
    q, k, v = tensors(kv_heads=4)
    assert whose(lambda: serving.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2))) == "pytorch"
    assert whose(lambda: serving.flash_attn_kvpacked_func(q, torch.stack([k, v], 2))) == "pytorch"


def test_the_other_preference_takes_ours(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_PREFER", "attnfuse")
    assert whose(lambda: serving.flash_attn_func(*tensors())) == "attnfuse"


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {"softcap": 1.5}),
        ({}, {"alibi_slopes": torch.ones(4)}),
        ({}, {"s_aux": torch.ones(4)}),
        ({}, {"window_size": (3, 0)}),
        ({"queries": 5}, {"causal": True}),
        ({}, {"return_attn_probs": True}),
        ({}, {"dropout_p": 0.5}),
        ({"value_size": 8}, {}),
    ],
    ids=lambda given: " ".join(given),
)
def test_ours_keep_what_a_cpu_has_no_fused_kernel_for(sizes, options):
    assert whose(lambda: serving.flash_attn_func(*tensors(**sizes), **options)) == "attnfuse"


@pytest.mark.parametrize("window", [(-1, 0), (2, 0), (2, 1), (2, -1), (-1, 1)])
def test_with_no_kernels_sdpa_also_takes_a_mask(window, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_PREFER", "attnfuse")
    monkeypatch.setattr(lowerings, "why_no_kernels", lambda device: "an old GPU")
    assert check(tensors(queries=5), window_size=window) == "pytorch"


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_a_scale_that_is_not_positive(scale):
    assert check(tensors(), causal=True, softmax_scale=scale) == "attnfuse"


@pytest.mark.parametrize("spoilt", [0, 1])
def test_an_infinite_input_does_not_give_a_row_of_zeros(spoilt):
    given = [x.bfloat16() for x in tensors(70, 70)]
    given[spoilt][0, 4, 1, 3] = torch.inf
    found = serving.flash_attn_func(*given, causal=True)
    assert found.isnan().any() and not (found == 0).all(-1).any()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("place", [(0, 4), (1, 0), (1, 4), (1, slice(None))], ids=str)
def test_nan_is_where_our_kernels_put_it(place, causal, monkeypatch):
    given = tensors()
    given[place[0]][0, place[1], 1, 3] = torch.nan
    found = serving.flash_attn_func(*given, causal=causal)
    monkeypatch.setenv("ATTNFUSE_PREFER", "attnfuse")
    expected = serving.flash_attn_func(*given, causal=causal)
    assert expected.isnan().any()
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_autocast_changes_nothing():
    given = tensors()
    with torch.autocast("cpu", BF16):
        found = serving.flash_attn_func(*given)
    assert torch.equal(found, serving.flash_attn_func(*given))


@pytest.mark.parametrize("switch", ["function", "variable"])
def test_batch_invariant_mode_takes_ours_in_code_that_is_already_compiled(switch, monkeypatch):
    given = tensors()
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "0")
    compiled = torch.compile(serving.flash_attn_func, backend="aot_eager", fullgraph=True)
    compiled(*given)
    assert whose(lambda: compiled(*given)) == "pytorch"
    if switch == "variable":
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with serving.set_batch_invariant(True if switch == "function" else None):
        together = compiled(*given)
        assert whose(lambda: compiled(*given)) == "attnfuse"
        assert torch.equal(serving.flash_attn_func(*(x[:1] for x in given)), together[:1])


def test_one_graph_serves_every_length():
    compiled = torch.compile(
        serving.flash_attn_func, backend="aot_eager", fullgraph=True, dynamic=True
    )
    for length, stance in ((5, "default"), (11, "fail_on_recompile")):
        given = tensors(length, length)
        with torch.compiler.set_stance(stance):
            found = compiled(*given, causal=True)
        torch.testing.assert_close(found, serving.flash_attn_func(*given, causal=True))
    assert whose(lambda: compiled(*given, causal=True)) == "pytorch"


def test_bad_arguments_have_the_same_errors():
    q, k, v = tensors(kv_heads=3)
    with pytest.raises(ValueError, match="not a multiple"):
        serving.flash_attn_func(q, k, v)
    with pytest.raises(ValueError, match="must have dtype"):
        serving.flash_attn_func(q, q.half(), q)
    with pytest.raises(ValueError, match="dropout_p"):
        serving.flash_attn_func(q, q, q, dropout_p=1.0)
