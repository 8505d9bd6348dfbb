"""Step 2: our kernels beside SDPA's flash and cuDNN kernels, FlexAttention and `generate`."""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnfuse
from attnfuse import serving
from benchmarks import machine, variants
from benchmarks.gpu.jobs import Job, Pool
from benchmarks.gpu.timing import DEVICE, HALF, REHEARSAL, differentiated, race, random
from benchmarks.race import OURS, compiled

_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
_PAGE = 16


def _on(backend: SDPBackend, *inputs: Tensor, **options: bool) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*inputs, **options)


def _flex(**options: Any) -> Callable[..., Tensor]:
    """On a CPU it compiles to other code, and has no backward."""
    return partial(flex_attention if REHEARSAL else compiled(flex_attention), **options)


def sequences(name: str, length: int, size: int, trains: bool, job: Job) -> None:
    """Batch 1, 32 heads. Flex's block mask is made beforehand, and is not timed."""
    heads, length = (2, 130) if REHEARSAL else (32, length)
    with DEVICE:
        variant = variants.make(name, 1, heads, length)
    keep, bias, cap = variant.keep, variant.bias, variant.cap

    def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        score = score if cap is None else (score / cap).tanh() * cap
        return score if bias is None else score + bias(h, i, j)

    sizes = None, None, length, length, DEVICE.type
    mask = keep and create_block_mask(lambda b, h, i, j: keep(b, i, j), *sizes)
    functions = {
        OURS: compiled(variant.plain, OURS),
        "Flex": _flex(score_mod=score_mod, block_mask=mask),
    }
    if variant.is_causal or keep is None:
        for who, backend in _BACKENDS.items():
            functions[who] = partial(_on, backend, is_causal=variant.is_causal)
    inputs = [random(1, heads, length, size, grad=trains) for _ in "qkv"]
    times = _race(job, {who: partial(differentiated, f, *inputs) for who, f in functions.items()})
    with DEVICE:
        flops = variant.flops(*inputs[:2]) * (3.5 if trains else 1)
    job.record(teraflops=flops / times[OURS] / 1e9)


def decode(count: int, keys: int, job: Job) -> None:
    """Shuffled pages of 16, with 32 heads on 8 of 128. The peers read the same keys unpaged."""
    count, keys, heads = (2, 512, 1) if REHEARSAL else (count, keys, 8)
    table = torch.randperm(count * keys // _PAGE, device=DEVICE).view(count, -1).int()
    q, pools = (
        random(count, 1, 4 * heads, 128),
        [random(table.numel(), _PAGE, heads, 128) for _ in "kv"],
    )
    lengths = torch.full((count,), keys, dtype=torch.int32, device=DEVICE)
    folded = q.view(count, heads, 4, 128)
    k, v = (pool[table].flatten(1, 2).transpose(1, 2).contiguous() for pool in pools)
    where = {"cache_seqlens": lengths, "block_table": table}
    contenders = {OURS: partial(serving.flash_attn_with_kvcache, q, *pools, **where)}
    contenders |= {who: partial(_on, backend, folded, k, v) for who, backend in _BACKENDS.items()}
    contenders["Flex"] = partial(_flex(enable_gqa=True), q.transpose(1, 2), k, v)
    rate = (k.nbytes + v.nbytes) / _race(job, contenders)[OURS] * 1e3
    job.record(gigabytes_a_second=rate / 1e9)
    job.record(share_of_bandwidth=rate / machine.measure(DEVICE.type).bandwidth)


def _race(job: Job, contenders: dict[str, Any]) -> dict[str, float]:
    times = race(job, contenders, needed=[OURS])
    job.record(speed_up={who: times[who] / times[OURS] for who in times if who != OURS})
    return times


@torch.no_grad()
def generation(job: Job) -> None:
    """Greedy, on a Llama with random weights, whose near ties may part the two replies."""
    import transformers

    layers, heads, prompt, new = (2, 2, 40, 4) if REHEARSAL else (8, 16, 2048, 128)
    sizes = {"hidden_size": heads * 128, "intermediate_size": heads * 256, "vocab_size": 1024}
    counts = {"num_attention_heads": heads, "num_key_value_heads": heads // 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, max_position_embeddings=4096, **sizes, **counts
    )
    stock = transformers.LlamaForCausalLM(config).to(DEVICE, HALF).eval()
    models = {
        OURS: attnfuse.hf.enable(copy.deepcopy(stock), options={"strict": True}),
        "stock": stock,
    }
    ids = torch.randint(3, 1024, (1, prompt), device=DEVICE)

    def reply(model: Any) -> list[int]:
        tokens = model.generate(ids, max_new_tokens=new, min_new_tokens=new, do_sample=False)
        return tokens[0, prompt:].tolist()

    ours, theirs = map(reply, models.values())
    job.record(same_tokens=next((n for n in range(new) if ours[n] != theirs[n]), new), of=new)
    job.wait_until_alone()
    rates: dict[str, float] = dict.fromkeys(models, 0.0)
    for who in [*models] * 2:
        start = time.perf_counter()
        reply(models[who])
        rates[who] = max(rates[who], new / (time.perf_counter() - start))
        job.record(tokens_a_second=rates)


_KINDS = ("plain", "window", "ALiBi", "soft cap", "documents")
JOBS: dict[str, Callable[[Job], None]] = {
    "prefill causal 8192 128": partial(sequences, "causal", 8192, 128, False),
    "decode 64 8192": partial(decode, 64, 8192),
    "training causal": partial(sequences, "causal", 8192, 128, True),
    "generation": generation,
    **{f"prefill {name}": partial(sequences, name, 8192, 128, False) for name in _KINDS},
    "prefill causal 8192 64": partial(sequences, "causal", 8192, 64, False),
    "prefill causal 1024 128": partial(sequences, "causal", 1024, 128, False),
    "decode 8 8192": partial(decode, 8, 8192),
    "decode 256 1024": partial(decode, 256, 1024),
    **{f"training {name}": partial(sequences, name, 8192, 128, True) for name in _KINDS[2:4]},
}


def direct(pool: Pool) -> None:
    pool.run(JOBS, 400, 280)


def work(job: Job) -> None:
    JOBS[job.name](job)
