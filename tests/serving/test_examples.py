"""The engine against transformers' `generate`, and the sharded example."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.probes import graphs_compiled

EXAMPLES = Path(__file__).parents[2] / "examples"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def check_engine(model, lengths=(3, 30, 1, 12), new_tokens=20, **options):
    """With so few pages and so small a budget that every path of the scheduler is taken."""
    options |= {"num_pages": 12, "page_size": 8, "max_batch_tokens": 16}
    shared = torch.randint(3, model.config.vocab_size, (20,)).tolist()
    prompts = [shared + torch.randint(3, model.config.vocab_size, (n,)).tolist() for n in lengths]
    prompts.append([5])
    engine = runpy.run_path(str(EXAMPLES / "engine.py"))["Engine"](model, **options)
    found = engine.generate(prompts, new_tokens)
    model.generation_config.eos_token_id = None
    for prompt, tokens in zip(prompts, found):
        inputs = torch.tensor([prompt], device=model.device)
        expected = model.generate(inputs, max_new_tokens=new_tokens, do_sample=False)
        assert tokens == expected[0, len(prompt) :].tolist()
    assert all(engine.counts[event] for event in ("swaps", "shared pages", "mixed steps"))
    assert engine.generate(prompts[:1], 2) == [found[0][:2]]
    assert graphs_compiled() == 1
    assert len(engine.pages.free) == options["num_pages"]


@pytest.mark.gpu
@pytest.mark.parametrize("pack", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_engine_equals_generate(transformers, pack):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 200}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3)
    model = transformers.LlamaForCausalLM(config).eval()
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    check_engine(model, pack_weights=pack)


@pytest.mark.slow
def test_the_engine_equals_generate_on_smollm2(transformers):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{SMOLLM2} cannot be downloaded")
    check_engine(model)


def output_of(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_engine_runs_as_a_script_on_a_folder(transformers, tmp_path):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    except OSError:
        pytest.skip(f"{SMOLLM2} cannot be downloaded")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, vocab_size=len(tokenizer))
    for part in (tokenizer, transformers.LlamaForCausalLM(config)):
        part.save_pretrained(tmp_path)
    assert "'shared pages'" in output_of("engine.py", tmp_path, "--max-new-tokens", "4")


@pytest.mark.slow
def test_sharded_keys_equal_one_process():
    assert "of the single-process result" in output_of("sharded_keys.py")
