"""Runs real vLLM in a process of its own, since it reads the plug-in's variable only once."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.vllm_speed import ENVIRONMENT

ROOT = Path(__file__).parents[3]


def start(prompts, plugged_in, **options):
    """`prompts` holds rounds, each a list of prompts as token ids."""
    with tempfile.NamedTemporaryFile("r") as file:
        job = json.dumps({"prompts": prompts, "options": options, "report": file.name})
        variables = ENVIRONMENT | {"ATTNFUSE_VLLM": str(int(plugged_in)), "PYTHONPATH": str(ROOT)}
        if options.get("tensor_parallel_size", 1) > 1:
            variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
        command, environment = [sys.executable, "-m", __name__], os.environ | variables
        done = subprocess.run(command, input=job, env=environment, capture_output=True, text=True)
        return done, file.read()


def serve(prompts, plugged_in, **options):
    done, report = start(prompts, plugged_in, **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    assert "attnfuse: running unfused" not in done.stdout + done.stderr
    return json.loads(report)


class Probe:
    """vLLM mixes this into each worker."""

    def watch(self):
        self.launched, self.dtypes, self.steps = Counter(), set(), 0

        def count(*_):
            self.steps += 1

        self.get_model().register_forward_pre_hook(count)
        if "attnfuse" in sys.modules:
            from attnfuse.runtime import call_cache, launch

            def counted(*args, prepare=launch.prepare):
                plan = prepare(*args)

                def kernel(tensors, *rest):
                    self.launched[f"{plan.lowering} {type(plan.program).__name__}"] += 1
                    self.dtypes.add(str(tensors[1].dtype))  # of a cache, in either program
                    plan.kernel(tensors, *rest)

                return dataclasses.replace(plan, kernel=kernel)

            launch.prepare = counted
            call_cache.clear()

    def seen(self):
        counts = {"launched": dict(self.launched), "steps": self.steps}
        return counts | {"dtypes": sorted(self.dtypes), "imported": "attnfuse" in sys.modules}


def main():
    from vllm import LLM, SamplingParams

    job = json.load(sys.stdin)
    defaults = {"dtype": "float32", "enforce_eager": True, "max_model_len": 512, "max_num_seqs": 4}
    llm = LLM(**defaults | job["options"], worker_extension_cls=f"{__spec__.name}.Probe")
    llm.collective_rpc("watch")
    greedy = SamplingParams(
        temperature=0, max_tokens=12, ignore_eos=True, logprobs=0, detokenize=False
    )
    rounds = ([{"prompt_token_ids": ids} for ids in prompts] for prompts in job["prompts"])
    replies = [reply for prompts in rounds for reply in llm.generate(prompts, greedy)]
    report = {
        "tokens": [list(reply.outputs[0].token_ids) for reply in replies],
        "logprobs": [reply.outputs[0].cumulative_logprob for reply in replies],
        "cached": [reply.num_cached_tokens for reply in replies],
        "workers": llm.collective_rpc("seen"),
    }
    Path(job["report"]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
