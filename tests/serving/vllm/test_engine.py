"""Real vLLM gives the same tokens with the plug-in as without. Run by `make test-vllm`."""

import importlib.util

import pytest
import torch

from tests.serving.vllm.engine import serve, start

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Prompts are cut into chunks that mix with decoding, and the second round finds a prefix cached.
CHUNKED = {"max_num_batched_tokens": 64, "block_size": 32, "enable_prefix_caching": True}
_IDS = torch.randint(3, 250, (150,), generator=torch.Generator().manual_seed(0)).tolist()
ROUNDS = [[_IDS, _IDS[100:105], _IDS[40:110]], [_IDS[:100] + _IDS[:9]]]
TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}


def check(found, expected, layers):
    assert found["tokens"] == expected["tokens"]
    assert found["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-2)
    assert not any(worker["imported"] for worker in expected["workers"])
    for worker in found["workers"]:
        launched = worker["launched"]
        assert launched.keys() == {"cpu Site", "cpu Update"}
        assert launched["cpu Site"] == launched["cpu Update"] == layers * worker["steps"] > 0


def test_smollm2_with_chunked_prefill_and_a_cached_prefix():
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(SMOL).encode
    story = "The river ran past the mill, under the bridge and out to the sea. " * 8
    first = [story + "Where did it end?", "The capital of France is", story[:300]]
    rounds = [list(map(encode, first)), [encode(story + "Who lived in the mill?")]]
    found, expected = (serve(rounds, on, model=SMOL, **CHUNKED) for on in (True, False))
    check(found, expected, layers=30)
    assert found["cached"][-1] >= 96


def saved(config, folder):
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return {"model": str(folder), "skip_tokenizer_init": True}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """A window in one layer, and a soft cap low enough to matter."""
    from transformers import Gemma2Config

    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    scores = {"sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32}
    config = Gemma2Config(
        **TINY, **heads, **scores, initializer_range=0.3, tie_word_embeddings=True
    )
    options = saved(config, tmp_path_factory.mktemp("gemma")) | CHUNKED
    return options, serve(ROUNDS, False, **options)


def test_windows_and_a_soft_cap_on_two_processes(gemma):
    options, expected = gemma
    found = serve(ROUNDS, True, **options, tensor_parallel_size=2)
    assert len(found["workers"]) == 2
    check(found, expected, layers=2)


def test_compiled_by_vllm(gemma):
    options, expected = gemma
    check(serve(ROUNDS, True, **options, enforce_eager=False), expected, layers=2)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512",
    reason="vLLM's own back end, the reference here, needs AVX-512 for fp8",
)
def test_an_fp8_cache(gemma):
    found, expected = (serve(ROUNDS, on, **gemma[0], kv_cache_dtype="fp8") for on in (True, False))
    assert found["workers"][0]["dtypes"] == ["torch.float8_e4m3fn"]
    check(found, expected, layers=2)


def test_latent_attention_is_refused_at_start_up(tmp_path):
    from transformers import DeepseekV2Config

    config = DeepseekV2Config(
        **TINY, num_attention_heads=2, num_key_value_heads=2, first_k_dense_replace=2
    )
    done, _ = start(ROUNDS, True, **saved(config, tmp_path))
    assert (
        done.returncode and "does not support latent attention (MLA)" in done.stdout + done.stderr
    )
