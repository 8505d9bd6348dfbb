"""A continuous-batching engine for Llama-style models, on `attnfuse.serving`'s layers.

    python examples/engine.py [model name or folder]

Each step packs one token for every decoding request, and fills the rest of a token budget with
chunks of prompts. Full pages are shared by requests that start alike. When pages run out, the
youngest request is swapped to host memory, and comes back when pages are free.
"""

import argparse
import itertools
import weakref
from collections import Counter, deque
from dataclasses import dataclass, field

import torch
import transformers
from torch import nn

from attnfuse import serving

_numbers = itertools.count()  # layer names are unique in a process
_packed = weakref.WeakValueDictionary()


@torch.library.custom_op("engine::project", mutates_args=())
def project(x: torch.Tensor, name: str, width: int) -> torch.Tensor:
    return _packed[name](x)


project.register_fake(lambda x, name, width: x.new_empty(x.shape[0], width))


class Linear(nn.Module):
    """Several projections as one. A CPU would lay out a plain weight again in every product, so
    it is packed once. Inductor cannot take a packed weight, which therefore goes by name."""

    def __init__(self, pack, *projections):
        super().__init__()
        weight = torch.cat([p.weight.detach() for p in projections])
        self.name, self.width = f"linear{next(_numbers)}", len(weight)
        self.packed = serving.packed_linear(weight) if pack else None
        self.register_buffer("weight", None if self.packed else weight)
        if self.packed:
            _packed[self.name] = self.packed

    def forward(self, x):
        return project(x, self.name, self.width) if self.weight is None else x @ self.weight.T


class Block(nn.Module):
    def __init__(self, source, config, cache_config, pack):
        super().__init__()
        own, mlp = source.self_attn, source.mlp
        self.qkv = Linear(pack, own.q_proj, own.k_proj, own.v_proj)
        self.gate_up = Linear(pack, mlp.gate_proj, mlp.up_proj)
        self.out, self.down = Linear(pack, own.o_proj), Linear(pack, mlp.down_proj)
        self.norms = nn.ParameterList(
            [source.input_layernorm.weight, source.post_attention_layernorm.weight]
        )
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_size, self.epsilon = own.head_dim, config.rms_norm_eps
        self.widths = [n * own.head_dim for n in (heads, kv_heads, kv_heads)]
        name = f"attention{next(_numbers)}"
        self.attention = serving.Attention(
            heads, own.head_dim, own.scaling, kv_heads, cache_config=cache_config, prefix=name
        )

    def forward(self, x, positions, cos_sin):
        qkv = self.qkv(serving.rms_norm(x, self.norms[0], self.epsilon))
        q, k, v = qkv.split(self.widths, 1)
        q, k = q.clone(), k.clone()  # so that Inductor rotates them without rewriting all of qkv
        serving.rotary_embedding(positions, q, k, self.head_size, cos_sin, is_neox=True)
        x = x + self.out(self.attention(q, k, v))
        gate_up = self.gate_up(serving.rms_norm(x, self.norms[1], self.epsilon))
        hidden = gate_up.new_empty(x.shape[0], self.gate_up.width // 2)
        serving.silu_and_mul(hidden, gate_up)
        return x + self.down(hidden)


class Model(nn.Module):
    """Takes its weights from a transformers model."""

    def __init__(self, source, cache_config, pack):
        super().__init__()
        config, body = source.config, source.model
        if config.model_type != "llama" or config.attention_bias or config.mlp_bias:
            raise ValueError("the engine runs Llama models without biases")
        self.embed, self.norm, self.head = (
            body.embed_tokens,
            body.norm,
            Linear(pack, source.lm_head),
        )
        self.blocks = nn.ModuleList(Block(x, config, cache_config, pack) for x in body.layers)
        positions = torch.arange(config.max_position_embeddings, device=source.device)
        cos, sin = body.rotary_emb(self.norm.weight, positions[None])
        pairs = cos.shape[2] // 2
        self.register_buffer("cos_sin", torch.cat([cos[0, :, :pairs], sin[0, :, :pairs]], 1))

    def forward(self, tokens, positions):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, positions, self.cos_sin)
        return self.norm(x)


@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, then what has been generated
    prompt_length: int
    cached: int = 0  # how many of the tokens have their K and V stored
    pages: list[int] = field(default_factory=list)
    swapped: list[torch.Tensor] | None = None


class Pages:
    """Counts each page's users. A full page keeps its contents, for reuse, until it is needed."""

    def __init__(self, count):
        self.free = dict.fromkeys(range(count))  # least recently used first
        self.users, self.by_prefix, self.prefix_of = Counter(), {}, {}

    def take(self, page=None):
        if page is None:
            page = next(iter(self.free))
            self.by_prefix.pop(self.prefix_of.pop(page, None), None)
        self.free.pop(page, None)
        self.users[page] += 1
        return page

    def publish(self, page, prefix):
        if prefix not in self.by_prefix:
            self.by_prefix[prefix], self.prefix_of[page] = page, prefix

    def release(self, pages):
        self.users.subtract(pages)
        self.free |= dict.fromkeys(page for page in reversed(pages) if not self.users[page])
        pages.clear()


class Engine:
    """Greedy decoding. `model` is a name, a folder or a transformers model."""

    def __init__(
        self,
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        *,
        dtype=torch.float32,
        device="cpu",
        num_pages=1024,
        page_size=16,
        max_batch_tokens=512,
        cache_dtype="auto",
        pack_weights=True,
        backend="attnfuse",
    ):
        if not isinstance(model, nn.Module):
            model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
        self.model = Model(model, serving.CacheConfig(page_size, cache_dtype), pack_weights)
        self.compiled = torch.compile(self.model, backend=backend, fullgraph=True)
        self.device, self.page_size, self.budget = model.device, page_size, max_batch_tokens
        self.longest = min(num_pages * page_size, model.config.max_position_embeddings)
        self.caches, self.pages, self.counts = [], Pages(num_pages), Counter()
        for layer in (block.attention for block in self.model.blocks):
            layer.process_weights_after_loading(model.dtype)
            spec = layer.get_kv_cache_spec()
            layer.kv_cache = torch.empty(
                spec.shape(num_pages), dtype=spec.dtype, device=self.device
            )
            self.caches += layer.kv_cache.unbind()

    @torch.no_grad()
    def generate(self, prompts, max_new_tokens, stop_tokens=()):
        """Each prompt's new tokens. `max_new_tokens` is one number, or one for each prompt."""
        if isinstance(max_new_tokens, int):
            max_new_tokens = [max_new_tokens] * len(prompts)
        requests = [Request(list(prompt), len(prompt)) for prompt in prompts]
        ends = {r: r.prompt_length + n for r, n in zip(requests, max_new_tokens, strict=True)}
        if not all(0 < r.prompt_length <= ends[r] <= self.longest for r in requests):
            raise ValueError(f"a request needs a prompt, and at most {self.longest} tokens in all")
        waiting, running = deque(r for r in requests if ends[r] > r.prompt_length), []
        while waiting or running:
            for request in self.step(self.schedule(waiting, running)):
                if len(request.tokens) == ends[request] or request.tokens[-1] in stop_tokens:
                    running.remove(request)
                    self.pages.release(request.pages)
        return [request.tokens[request.prompt_length :] for request in requests]

    def schedule(self, waiting, running):
        """How many tokens each request runs in this step. Older requests go first."""
        batch, budget = {}, self.budget
        while budget and (len(batch) < len(running) or self.admit(waiting, running)):
            request = running[len(batch)]
            count = min(len(request.tokens) - request.cached, budget)
            missing = self.pages_for(request.cached + count) - len(request.pages)
            if missing > len(self.pages.free):
                waiting.appendleft(self.swap_out(running.pop()))
                continue
            request.pages += [self.pages.take() for _ in range(missing)]
            batch[request], budget = count, budget - count
        return batch

    def admit(self, waiting, running):
        if not waiting or self.pages_for(len(waiting[0].tokens)) > len(self.pages.free):
            return False
        request = waiting.popleft()
        running.append(request)
        if request.swapped is not None:
            self.swap_in(request)
            return True
        # The last token always runs, since its logits are needed.
        for end in range(self.page_size, len(request.tokens), self.page_size):
            page = self.pages.by_prefix.get(tuple(request.tokens[:end]))
            if page is None:
                break
            request.pages.append(self.pages.take(page))
            request.cached = end
            self.counts["shared pages"] += 1
        return True

    def pages_for(self, tokens):
        return -(-tokens // self.page_size)

    def swap_out(self, request):
        count = len(request.pages)
        mapping = torch.tensor([request.pages, list(range(count))], dtype=torch.int64).T
        request.swapped = [c.new_empty(count, *c.shape[1:], device="cpu") for c in self.caches]
        for cache, host in zip(self.caches, request.swapped):
            serving.swap_blocks(cache, host, mapping)
        self.pages.release(request.pages)
        self.counts["swaps"] += 1
        return request

    def swap_in(self, request):
        request.pages = [self.pages.take() for _ in request.swapped[0]]
        mapping = torch.tensor(
            [list(range(len(request.pages))), request.pages], dtype=torch.int64
        ).T
        for cache, host in zip(self.caches, request.swapped):
            serving.swap_blocks(host, cache, mapping)
        request.swapped = None

    def step(self, batch):
        """Run the batch, and return the requests that have gained a token."""
        size, tokens, positions, slots = self.page_size, [], [], []
        self.counts["steps"] += 1
        self.counts["mixed steps"] += min(batch.values()) == 1 < max(batch.values())
        for request, count in batch.items():
            span = range(request.cached, request.cached + count)
            tokens += request.tokens[span.start : span.stop]
            positions += span
            slots += [request.pages[p // size] * size + p % size for p in span]
            request.cached += count
            for page in range(span.start // size, span.stop // size):
                self.pages.publish(request.pages[page], tuple(request.tokens[: (page + 1) * size]))
        starts, lengths = [0, *itertools.accumulate(batch.values())], [r.cached for r in batch]
        width = -(-self.pages_for(max(lengths)) // 16) * 16  # few shapes, so few kernel plans
        metadata = serving.AttentionMetadata(
            query_start_loc=self.tensor(starts),
            seq_lens=self.tensor(lengths),
            block_table=self.tensor([r.pages + [0] * (width - len(r.pages)) for r in batch]),
            max_query_len=max(batch.values()),
            max_seq_len=max(lengths),
        )
        # Dynamo would compile again for a batch of one token, so that gets a token of padding.
        inputs = [self.tensor(x + [0] * (len(x) == 1)) for x in (tokens, positions)]
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        with serving.set_forward_context(metadata, slot_mapping=self.tensor(slots)):
            hidden = self.compiled(*inputs)
        ready = {r: end - 1 for r, end in zip(batch, starts[1:]) if r.cached == len(r.tokens)}
        if ready:
            logits = self.model.head(hidden[self.tensor(list(ready.values()))])
            for request, token in zip(ready, logits.argmax(1).tolist()):
                request.tokens.append(token)
        return list(ready)

    def tensor(self, numbers):
        return torch.tensor(numbers, dtype=torch.int32, device=self.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=40)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    questions = ["Why is the sky blue?", "Name three rivers.", "What is a cache?", "Who was Ada?"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    # So few pages, and so small a budget, that prompts are chunked and requests are swapped.
    pages = 2 * -(-(max(map(len, prompts)) + args.max_new_tokens) // 16)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    engine = Engine(args.model, device=device, num_pages=pages, max_batch_tokens=32)
    answers = engine.generate(prompts, args.max_new_tokens, [tokenizer.eos_token_id])
    for question, answer in zip(questions, answers):
        print(f"{question}\n  {tokenizer.decode(answer, skip_special_tokens=True)!r}")
    print(dict(engine.counts))


if __name__ == "__main__":
    main()
