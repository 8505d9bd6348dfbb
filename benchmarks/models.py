"""Pretrained models, downloaded from the Hugging Face hub."""

import copy
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import attnfuse
from benchmarks.machine import Machine
from benchmarks.prefill import Job
from benchmarks.race import BY_NAME, OURS, Contenders, Row, compiled, race

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 48


def load(name: str, attention: str, kind: str = "AutoModelForCausalLM", **changes: Any) -> Any:
    import transformers

    importlib.import_module("attnfuse.hf")  # it registers the name
    settings = {"attn_implementation": attention, "dtype": torch.float32}
    model = getattr(transformers, kind).from_pretrained(name, **settings | changes)
    return model.to(torch.get_default_device()).eval()


def whole(machine: Machine) -> Iterator[Job]:
    """float32. attnfuse, "eager" and "Inductor" run the model's eager attention."""
    ids = functools.partial(torch.randint, 1000, 20000)
    yield lambda: _forward("BERT, 128 tokens", "google-bert/bert-base-uncased", ids((1, 128)))
    image = torch.randn(1, 3, 224, 224)
    yield lambda: _forward("ViT, 197 patches", "google/vit-base-patch16-224", image)
    yield lambda: _forward("SmolLM2, a prompt of 4,096", SMOLLM, ids((1, 4096)))


def static(machine: Machine) -> Iterator[Job]:
    """One step of SmolLM2's `forward` in float32, with 4,096 of 8,192 places filled. By name only
    attention differs from SDPA."""
    yield _static_decode


def batching(machine: Machine) -> Iterator[Job]:
    """SmolLM2 in float32, on 12 prompts of 50 to 500 tokens with 48 new tokens each: 576 tokens in
    the time given. The peer is `generate_batch` with SDPA, and by name only attention differs from
    it. The engine is `examples/engine.py`; on a CPU it can also pack its weights, a gain that is
    not attention's."""
    yield _generate_batch
    yield _engine


def _stock_and_ours(name: str, kind: str) -> dict[str, Any]:
    plain, default = load(name, "eager", kind), load(name, "sdpa", kind)
    return {
        OURS: compiled(plain, OURS),
        "eager": plain,
        "Inductor": compiled(plain),
        "SDPA": default,
        "Inductor + SDPA": compiled(default),
    }


def _forward(label: str, name: str, given: Tensor) -> Row:
    options = {"use_cache": False} if name == SMOLLM else {}
    run = torch.no_grad()(lambda model: model(given, **options).last_hidden_state)
    models = _stock_and_ours(name, "AutoModel")
    return race(label, {who: functools.partial(run, model) for who, model in models.items()})


@torch.no_grad()
def _static_decode(filled: int = 4096, capacity: int = 8192) -> Row:
    from transformers import StaticCache

    models = _stock_and_ours(SMOLLM, "AutoModelForCausalLM")
    models[OURS] = attnfuse.hf.enable(load(SMOLLM, "sdpa"), options={"strict": True})
    models[BY_NAME] = load(SMOLLM, "attnfuse")
    ids, cache = (
        torch.randint(1000, 20000, (1, filled + 1)),
        StaticCache(models["SDPA"].config, capacity),
    )
    models["SDPA"](ids[:, :-1], cache=cache, logits_to_keep=1)
    token, position = ids[:, -1:].clone(), torch.tensor([[filled]])

    def step(model: Any) -> Tensor:
        for layer in cache.layers:
            layer.cumulative_length.fill_(filled)
        return model(token, position_ids=position, cache=cache).logits

    contenders: Contenders = {who: functools.partial(step, m) for who, m in models.items()}
    return race("SmolLM2, decode at 4,096 of a static 8,192", contenders, budget=10)


def requests() -> list[list[int]]:
    random = torch.Generator().manual_seed(0)
    lengths = torch.linspace(50, 500, 12).long().tolist()
    return [
        torch.randint(1000, 20000, (n,), generator=random, device="cpu").tolist() for n in lengths
    ]


def generate_batch(model: Any, prompts: list[list[int]]) -> list[list[int]]:
    from transformers import ContinuousBatchingConfig, GenerationConfig

    generation = GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1)
    batching = ContinuousBatchingConfig(page_size=32, num_blocks=256, max_batch_tokens=512)
    results = model.generate_batch(prompts, generation, batching).values()
    if errors := [result.error for result in results if result.error]:
        raise RuntimeError(errors[0])
    return [result.generated_tokens for result in results]


def _generate_batch() -> Row:
    stock, prompts = load(SMOLLM, "sdpa"), requests()
    models = {OURS: attnfuse.hf.enable(copy.deepcopy(stock)), "SDPA": stock}
    models[BY_NAME] = load(SMOLLM, "attnfuse")
    contenders: Contenders = {
        who: functools.partial(generate_batch, model, prompts) for who, model in models.items()
    }
    return race("`generate_batch` after `enable`", contenders)


def _engine() -> Row:
    from examples.engine import Engine, Pages

    def generate(engine: Any) -> list[list[int]]:
        engine.pages = Pages(512)  # no prefix is left from the last turn
        return engine.generate(prompts, NEW_TOKENS)

    stock, prompts = load(SMOLLM, "sdpa"), requests()
    contenders: Contenders = {
        who: functools.partial(generate, Engine(stock, num_pages=512, pack_weights=packed))
        for who, packed in ((OURS, False), (f"{OURS}, packed weights", True))
    }
    return race("the engine", contenders | {"SDPA": lambda: generate_batch(stock, prompts)})
