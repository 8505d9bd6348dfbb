"""SmolLM2-135M in float32 in real vLLM, with the plug-in and with vLLM's own CPU backend.

Both engines stay up and take turns at each step, and their greedy tokens must agree. Each figure
is from the median step. The last two columns are the time in attention and cache writes.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import time
import warnings
from pathlib import Path

# The first four keep vLLM off the network. The last keeps the engine in its caller's process.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# name: (sequences, tokens in each prompt, tokens to generate). With one, the prompt is timed.
ROWS = {
    "decode, context 100": (1, 100, 48),
    "decode, context 2,048": (1, 2048, 24),
    "decode, 8 x context 300": (8, 300, 12),
    "prefill, 1,024": (1, 1024, 1),
}


def _time_attention(model, spent):
    def timed(method):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = method(*args, **kwargs)
            spent[0] += time.perf_counter() - start
            return result

        return call

    layers = [module.impl for module in model.modules() if hasattr(module, "impl")]
    for layer in layers:
        layer.forward, layer.do_kv_cache_update = map(
            timed, (layer.forward, layer.do_kv_cache_update)
        )
    return {type(layer).__module__.partition(".")[0] for layer in layers}


def _engine(pipe, owner, compiled):
    """Takes a batch of prompts, or answers "step" with that step's times and its tokens."""
    os.environ.update(ENVIRONMENT, ATTNFUSE_VLLM=str(int(owner == "attnfuse")))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm import LLM, SamplingParams

    warnings.filterwarnings("error", "attnfuse")  # a fallback must not be timed as a kernel
    llm = LLM(
        MODEL, dtype="float32", enforce_eager=not compiled, max_model_len=4096, max_num_seqs=8
    )
    engine, spent, requests = llm.llm_engine, [0.0], 0
    assert llm.apply_model(lambda model: _time_attention(model, spent)) == [{owner}]
    while job := pipe.recv():
        if job == "step":
            spent[0], start = 0.0, time.perf_counter()
            replies = engine.step()
            seconds = time.perf_counter() - start
            tokens = {reply.request_id: list(reply.outputs[0].token_ids) for reply in replies}
            pipe.send(((seconds, spent[0]), (tokens, engine.has_unfinished_requests())))
            continue
        prompts, count = job
        if count == 1:
            llm.reset_prefix_cache()
        greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, detokenize=False)
        for ids in prompts:
            engine.add_request(str(requests := requests + 1), {"prompt_token_ids": ids}, greedy)


def _race(pipes, prompts, count):
    """For each step, the times of both engines. They take turns, as a machine's speed drifts."""
    for pipe in pipes.values():
        pipe.send((prompts, count))
    steps, is_running = [], True
    while is_running:
        times, results = {}, []
        for owner in sorted(pipes, reverse=random.random() < 0.5):
            time.sleep(0.02)  # until the other's threads have stopped spinning
            pipes[owner].send("step")
            times[owner], result = pipes[owner].recv()
            results.append(result)
        assert results[0] == results[1], "the tokens differ"
        steps.append((*times["attnfuse"], *times["vllm"]))
        is_running = results[0][1]
    return steps


def _row(pipes, name, rounds):
    sequences, length, count = ROWS[name]
    prompts = [random.choices(range(100, 9000), k=length) for _ in range(sequences)]
    _race(pipes, prompts, min(count, 2))  # fills the prefix cache, and builds kernels
    samples = []
    for _ in range(rounds):
        steps = _race(pipes, prompts, count)
        samples += steps[1:] if count > 1 else [tuple(map(sum, zip(*steps)))]
    ours, our_part, theirs, their_part = map(statistics.median, zip(*samples))
    tokens = sequences * (length if count == 1 else 1)
    rates = [f"{tokens / seconds:,.1f}" for seconds in (ours, theirs)]
    parts = [f"{seconds * 1e3:,.2f}" for seconds in (our_part, their_part)]
    return [name, *rates, f"**{theirs / ours:.2f}**", *parts]


def main():
    from benchmarks import machine, page

    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm_speed", description=__doc__)
    parser.add_argument("--page", type=Path, help="a Markdown file whose section to replace")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--compiled", action="store_true", help="let vLLM compile the model")
    options = parser.parse_args()
    random.seed(0)
    context, pipes = multiprocessing.get_context("spawn"), {}
    for owner in ("attnfuse", "vllm"):
        pipes[owner], theirs = context.Pipe()
        context.Process(target=_engine, args=(theirs, owner, options.compiled), daemon=True).start()
        theirs.close()
    lines = [["tokens a second", "plug-in", "vLLM", "speed-up", "plug-in (ms)", "vLLM (ms)"]]
    lines += [_row(pipes, name, options.rounds) for name in ROWS]
    for pipe in pipes.values():
        pipe.send(None)
    mode = "vLLM compiles the model." if options.compiled else "The model is not compiled."
    method = " ".join([*__doc__.split(), mode, "`make bench-vllm` writes this section."])
    text = "\n\n".join(["## In vLLM", method, page.markdown(lines), str(machine.measure("cpu"))])
    print(text)
    if options.page:
        page.replace_section(options.page, "vllm", text)


if __name__ == "__main__":
    main()
