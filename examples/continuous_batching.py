"""Stream several answers at once.

python examples/continuous_batching.py [MODEL] [--prompt TEXT]...
"""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig

import attnfuse

PROMPTS = ["Why is the sky blue?", "Name three rivers.", "What is a compiler?"]


def encode(tokenizer, text):
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return tokenizer(text).input_ids


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", action="append")
    parser.add_argument("--tokens", type=int, default=48)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    attnfuse.hf.enable(model)

    requests = [encode(tokenizer, text) for text in options.prompt or PROMPTS]
    pages = sum((len(ids) + options.tokens) // 16 + 2 for ids in requests)
    settings = ContinuousBatchingConfig(page_size=16, num_blocks=pages, max_batch_tokens=512)
    with model.continuous_batching_context_manager(continuous_batching_config=settings) as manager:
        shown = {
            manager.add_request(ids, max_new_tokens=options.tokens, streaming=True): 0
            for ids in requests
        }
        while shown:
            result = manager.get_result(timeout=1)
            if result is None:
                if not manager.is_running():
                    sys.exit("The generation thread has stopped.")
                continue
            if result.error:
                sys.exit(result.error)
            fresh = result.generated_tokens[shown[result.request_id] :]
            if len(fresh) >= 8 or result.is_finished():
                text = tokenizer.decode(fresh, skip_special_tokens=True)
                print(f"{result.request_id}: {text!r}", flush=True)
                shown[result.request_id] += len(fresh)
            if result.is_finished():
                del shown[result.request_id]


if __name__ == "__main__":
    main()
