"""llama.cpp as a peer. It needs the program `llama-bench` and the package `gguf`."""

import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

import attnfuse
from benchmarks import generation
from benchmarks.costs import Table
from benchmarks.machine import Machine
from benchmarks.race import OURS

_CACHES = {torch.bfloat16: "bf16", torch.float32: "f16"}  # `llama-bench` has no float32 cache
_TURNS = 2


@torch.no_grad()
def speed(machine: Machine) -> Table:
    """Tokens a second of SmolLM2, in turns, with the same weights and threads. Beside float32
    weights, llama.cpp's cache is float16. It runs with and without its flash attention, and the
    faster counts.
    `llama-bench` times the model alone, while our figure includes `generate` and its sampling."""
    table = [["dtype", "context", "`enable`", "llama.cpp", "ratio"]]
    for dtype, name in _CACHES.items():
        model = generation.smollm(dtype)
        with tempfile.TemporaryDirectory() as folder:
            _write(model, file := Path(folder, "model.gguf"))
            contenders = {OURS: attnfuse.hf.enable(model)}
            for length in (100, 1024):
                turns = [
                    (1 / generation.step_times(contenders, length)[0][0], _rate(file, name, length))
                    for _ in range(_TURNS)
                ]
                ours, peer = map(statistics.median, zip(*turns))
                rates = [f"{ours:.1f}", f"{peer:.1f}", f"**{ours / peer:.2f}**"]
                table.append([str(dtype).removeprefix("torch."), f"{length:,}", *rates])
    return table


def _rate(file: Path, cache: str, length: int) -> float:
    options = {"-m": file, "-p": 0, "-n": 24, "-d": length, "-t": torch.get_num_threads(), "-r": 3}
    options |= {"-ctk": cache, "-ctv": cache, "-fa": "0,1", "-o": "json"}
    command = ["llama-bench", *(str(x) for pair in options.items() for x in pair)]
    runs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return max(statistics.median(run["samples_ts"]) for run in runs)


def _write(model: Any, file: Path) -> None:
    """For timing only: it has no tokenizer, and its heads keep transformers' rotary order."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        name = names.get_name(name, try_suffixes=(".weight",))
        if weight.dtype == torch.bfloat16 and weight.ndim == 2:
            raw = weight.detach().view(torch.uint8).numpy()
            writer.add_tensor(name, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
