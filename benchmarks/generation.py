"""`generate` with default settings: the waits, the prompts and the tokens a second."""

import copy
import functools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import attnfuse
from benchmarks import costs, limits, models
from benchmarks.costs import Table
from benchmarks.machine import Machine
from benchmarks.prefill import Job
from benchmarks.race import BY_NAME, OURS, Row, race

_REPLY, _TURNS = 24, 3
_NAMES = {torch.bfloat16: "bfloat16", torch.float32: "float32"}
_LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}


def start(machine: Machine) -> Table:
    """SmolLM2 in bfloat16, in a new process: the seconds to a first reply of 24 tokens to a prompt
    of 100. A cold start has empty caches, and a warm one finds those of the cold one. The yardstick
    is stock Inductor's cold compile of one forward pass. Then come a prompt of 1,024, a second
    turn, a padded batch and beams. Each of their waits is its first call's time less its second's.
    """

    def waits(how: str, caches: str) -> Any:
        return costs.apart(__name__, [how, machine.device], caches)

    def cold(how: str) -> float:
        with tempfile.TemporaryDirectory() as caches:
            return waits(how, caches)[0]

    with tempfile.TemporaryDirectory() as caches:
        (first, *later), (second, *_) = waits("later calls", caches), waits("enable", caches)
    yardstick, by_name, stock = cold("inductor"), cold("by name"), cold("stock")
    return [
        ["start", "seconds", "ratio"],
        ["stock, which waits for nothing", f"{stock:.1f}", ""],
        ["Inductor, one forward pass", f"{yardstick:.1f}", ""],
        ["`enable`, cold", f"{first:.1f}", f"**{first / yardstick:.2f}** of Inductor's"],
        ["by name, cold", f"{by_name:.1f}", f"**{by_name / yardstick:.2f}** of Inductor's"],
        ["`enable`, warm", f"{second:.1f}", f"**{second / first:.2f}** of cold"],
        ["the four later waits", f"{sum(later):.1f}", f"**{sum(later) / first:.2f}** of the first"],
    ]


@torch.no_grad()
def speed(machine: Machine) -> Table:
    """Tokens a second in `generate`, from the median step. The limit is reading the weights and the
    cache once, which is timed after each step. By name only attention differs from stock, so the
    time that it saves, over the time that `enable` saves, is attention's share. In float32 the
    tokens are stock's. The error is the distance of the logits from float32's, over stock's: the
    geometric mean for 96 replies, with its standard error."""
    header = ["model", "context", "`enable`", "by name", "SDPA", "speed-up", "of the limit"]
    table = [[*header, "attention's", "error"]]
    for name, load, lengths in (
        ("SmolLM2", functools.partial(smollm, torch.bfloat16), (100, 4096)),
        ("SmolLM2", functools.partial(smollm, torch.float32), (100, 4096)),
        ("Llama 3.2 1B's shape", _random_llama, (100, 1024)),
    ):
        contenders = _contenders(load())
        stock = contenders["SDPA"]
        error = _error(contenders) if name == "SmolLM2" and stock.dtype != torch.float32 else ""
        for length in lengths:
            (ours, named, peer), limit = step_times(contenders, length)
            row = [f"{name}, {_NAMES[stock.dtype]}", f"{length:,}"]
            row += [f"{1 / seconds:.1f}" for seconds in (ours, named, peer)]
            row += [f"**{peer / ours:.2f}**", f"**{limit / ours:.0%}**" if limit else ""]
            row += [f"{max(peer - named, 0) / (peer - ours):.0%}", error]
            print(*row, sep=", ", flush=True)
            table.append(row)
    return table


def prompts(machine: Machine) -> Iterator[Job]:
    """A prompt of SmolLM2 up to its first token. With `mode="default"`, `enable` compiles a graph
    of each block; by default it compiles none. By name only attention differs from SDPA."""
    for dtype in _NAMES:
        yield functools.partial(_prompt_row, dtype, 100)
        yield functools.partial(_prompt_row, dtype, 2048)


def smollm(dtype: torch.dtype) -> Any:
    return models.load(models.SMOLLM, "sdpa", dtype=dtype)


def step_times(contenders: dict[str, Any], length: int) -> tuple[list[float], float]:
    """The median step of each contender, and the limit beside ours. The limit is 0 on a GPU."""
    ids, ours = _prompt(length), contenders[OURS]
    cache = ours(ids[:, :-1].clone(), logits_to_keep=1).cache
    memory = [
        *ours.parameters(),
        *(x for layer in cache.layers for x in (layer.keys, layer.values)),
    ]
    watches = {who: _Stopwatch(None) for who in contenders}
    watches[OURS] = _Stopwatch(limits.reading(memory) if ids.is_cpu else None)
    for _ in range(_TURNS):
        replies = [
            _reply(model, ids, streamer=watches[who], cache=copy.deepcopy(cache))
            for who, model in contenders.items()
        ]
        if ours.dtype == torch.float32 and not all(torch.equal(x, replies[0]) for x in replies):
            raise AssertionError(f"the tokens of {OURS} are not stock's")
    steps = [statistics.median(watch.steps) for watch in watches.values()]
    return steps, statistics.median(watches[OURS].limits or [0])


class _Stopwatch:
    """A streamer that times each step, and then `limit`."""

    def __init__(self, limit: Callable[[], object] | None) -> None:
        self.limit, self.count, self.began = limit, 0, 0.0
        self.steps: list[float] = []
        self.limits: list[float] = []

    def put(self, tokens: Tensor) -> None:
        now, self.count = time.perf_counter(), self.count + 1
        if self.count > 2:  # the prompt comes first, and then its token
            self.steps.append(now - self.began)
            if self.limit is not None:
                self.limit()
                self.limits.append(time.perf_counter() - now)
        self.began = time.perf_counter()

    def end(self) -> None:
        self.count = 0


def _contenders(stock: Any) -> dict[str, Any]:
    ours, named = _sharing_weights(stock), _sharing_weights(stock)
    named.set_attn_implementation("attnfuse")
    return {OURS: attnfuse.hf.enable(ours, options={"strict": True}), BY_NAME: named, "SDPA": stock}


def _sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def _random_llama() -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig, initialization

    config = LlamaConfig(**_LLAMA_1B, tie_word_embeddings=True, pad_token_id=0)
    with initialization.no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.tie_weights()
    noise = torch.randn(2**20 + 1, dtype=torch.bfloat16) / 50  # drawing them all would be slow
    for weight in model.parameters():
        for part in weight.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + (weight.ndim == 1))
    return model.eval()


def _error(contenders: dict[str, Any]) -> str:
    """All three are made to take the tokens of float32. Rounding errors grow through the layers by
    chance, so one prompt's ratio may be anything from 0.7 to 1.6."""
    options = {"output_logits": True, "return_dict_in_generate": True}
    float32 = smollm(torch.float32)

    def log_ratios(ids: Tensor) -> Tensor:
        exact = _reply(float32, ids, 8, **options)

        def same_token(row: int, tokens: Tensor) -> list[int]:
            return [int(exact.sequences[row, len(tokens)])]

        def distances(model: Any) -> Tensor:
            logits = _reply(model, ids, 8, prefix_allowed_tokens_fn=same_token, **options).logits
            return (torch.cat(logits, 1) - torch.cat(exact.logits, 1)).norm(dim=1)

        return (distances(contenders[OURS]) / distances(contenders["SDPA"])).log()

    logs = torch.cat([log_ratios(ids) for ids in _prompt(40, 96).split(4)])
    return f"{logs.mean().exp():.2f} ± {logs.std() / len(logs) ** 0.5:.2f}"


@torch.no_grad()
def _prompt_row(dtype: torch.dtype, length: int) -> Row:
    contenders, ids = _contenders(smollm(dtype)), _prompt(length)
    with_graphs = attnfuse.hf.enable(_sharing_weights(contenders["SDPA"]), mode="default")
    contenders[f"{OURS}, with graphs"] = with_graphs
    calls = {who: lambda m=m: m(ids, logits_to_keep=1).logits for who, m in contenders.items()}
    # Rounding differs through 30 layers, so in bfloat16 `speed` judges the error instead.
    unlike = () if dtype == torch.float32 else calls
    return race(f"{_NAMES[dtype]}, {length:,} tokens", calls, unlike=unlike)


def _prompt(length: int, batch: int = 1) -> Tensor:
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(1000, 20000, (batch, length), generator=random, device="cpu")
    return ids.to(torch.get_default_device())


def _reply(model: Any, ids: Tensor, tokens: int = _REPLY, **options: Any) -> Any:
    return model.generate(ids, max_new_tokens=tokens, min_new_tokens=tokens, **options)


def _seconds(call: Callable[[], Any]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


@torch.no_grad()
def _waits(how: str) -> list[float]:
    attention = "attnfuse" if how == "by name" else "sdpa"
    model, ids = models.load(models.SMOLLM, attention, dtype="auto"), _prompt(100)
    if how == "inductor":
        return [_seconds(lambda: torch.compile(model)(ids, use_cache=False))]
    prepare = (lambda x: x) if how in ("stock", "by name") else attnfuse.hf.enable
    first = _seconds(lambda: _reply(prepare(model), ids))
    if how != "later calls":
        return [first]
    turn = _reply(model, ids, 4, return_dict_in_generate=True)
    longer, mask = torch.cat([turn.sequences, _prompt(20)], 1), torch.ones(3, 40, dtype=torch.long)
    mask[1:, :15] = 0
    later = (
        lambda: _reply(model, _prompt(1024), 4),
        lambda: _reply(model, longer, 4, cache=copy.deepcopy(turn.cache)),
        lambda: _reply(model, _prompt(40, 3), 4, attention_mask=mask),
        lambda: _reply(model, ids, 4, num_beams=4),
    )
    return [first, *(max(_seconds(call) - _seconds(call), 0) for call in later)]


if __name__ == "__main__":
    if sys.argv[2] != "cpu":
        torch.set_default_device(sys.argv[2])
    print(json.dumps(_waits(sys.argv[1])))
