"""A model with a serving layer, the things that can be done to it, and a float64 account of it.

A scenario is a `Design` and a list of steps. Each step acts on the model through its public
interface and on the `Account`, which shares no code with attnfuse. Calls compare the two.
"""

import contextlib
import copy
import gc
import io
import math
import random
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

from attnfuse import serving
from tests.serving.oracle import BF16, E4M3, F16, F32, F64, cumulative, dense, fresh_name, ints
from tests.serving.oracle import quantized as to_fp8

HEADS, KV_HEADS, SIZE, RANK, NOPE, ROPE, SCALE = 4, 2, 8, 12, 6, 4, 0.3
SEQUENCES, WIDTH, PAGE = 3, 8, 8  # a row of the block table has WIDTH pages
PAGES = SEQUENCES * WIDTH + 2  # an idle slot's page, and a spare one
SLOPES = [0.9, 0.41, 0.23, 0.07]


@dataclass(frozen=True)
class Design:
    mla: bool = False
    value_size: int = SIZE
    fp8: bool = False
    checkpoint_scales: bool = False
    calibrate: bool = False
    sinks: bool = False
    alibi: bool = False
    window: int | None = None
    shared: bool = False  # a second layer reads the first one's cache


class Model(nn.Module):
    def __init__(self, design, name):
        super().__init__()
        cache = serving.CacheConfig(PAGE, "fp8" if design.fp8 else "auto", design.calibrate)
        common = {"cache_config": cache, "quant_config": design.checkpoint_scales or None}
        self.sinks = nn.Parameter(torch.randn(HEADS)) if design.sinks else None
        self.reader = None
        if design.mla:
            projection = nn.Linear(RANK, HEADS * (NOPE + design.value_size), bias=False)
            sizes = HEADS, SCALE, NOPE, ROPE, design.value_size, None, RANK
            self.layer = serving.MLAAttention(*sizes, projection, prefix=name, **common)
            return
        sizes = HEADS, SIZE, SCALE, KV_HEADS, SLOPES if design.alibi else None
        common |= {"sinks": self.sinks, "head_size_v": design.value_size}
        common |= {"per_layer_sliding_window": design.window}
        self.layer = serving.Attention(*sizes, prefix=name, **common)
        if design.shared:
            sharing = {"prefix": f"{name}.reader", "kv_sharing_target_layer_name": name}
            self.reader = serving.Attention(*sizes, **sharing, **common)

    def layers(self):
        return [self.layer] if self.reader is None else [self.layer, self.reader]

    def paged(self):
        """The cache, as tensors whose first dimension is the page."""
        cache = self.layer.kv_cache
        return [cache] if isinstance(cache, torch.Tensor) and cache.ndim < 5 else list(cache)

    def forward(self, q, k, v, moves=None, peek=False, lengths=None):
        if lengths is not None:
            lengths[0].copy_(lengths[1])
        if moves is not None:
            for part in self.paged():
                serving.swap_blocks(part, part, moves)
        out = self.layer(q, k, v)
        if self.reader is not None:
            out = (out + self.reader(q, None, None)) / 2
        return out, [part.float() + 0 for part in self.paged()] if peek else None


@dataclass
class Account:
    """What the model should hold."""

    weights: dict  # by their names in the state dict
    stored: list  # K and V, or the latent vector and k_pe: [slots, heads, size], not descaled
    table: torch.Tensor
    to_calibrate: bool
    scales: list = field(default_factory=lambda: [torch.tensor(1.0)] * 2)
    lengths: list = field(default_factory=lambda: [0] * SEQUENCES)
    spare_page: int = PAGES - 2

    def slots(self, sequence, start, stop):
        j = torch.arange(start, stop)
        return self.table[sequence, j // PAGE].long() * PAGE + j % PAGE


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(F32)


class World:
    def __init__(self, design):
        self.design, self.name, self.compiled = design, fresh_name(), {}
        parts = [(1, RANK), (1, ROPE)]
        self.parts = parts if design.mla else [(KV_HEADS, SIZE), (KV_HEADS, design.value_size)]
        stored = [torch.zeros(PAGES * PAGE, *part, dtype=F64) for part in self.parts]
        table = torch.randperm(SEQUENCES * WIDTH).view(SEQUENCES, WIDTH).int()
        self.account = Account(self.new_weights(), stored, table, design.calibrate)
        self.model = Model(design, self.name)
        self.model.load_state_dict(self.account.weights, strict=False)
        self.bind()

    def new_weights(self):
        if self.design.mla:
            rows = HEADS * (NOPE + self.design.value_size)
            return {"layer.kv_b_proj.weight": torch.randn(rows, RANK) / 3}
        return {"sinks": torch.randn(HEADS) * 2} if self.design.sinks else {}

    # Steps that change the model

    def bind(self, form="tensor", as_bytes=False, inference=False):
        """A new cache, with the contents of the account's."""
        dtype = E4M3 if self.design.fp8 else F32
        k, v = (x.unflatten(0, (PAGES, PAGE)) for x in self.account.stored)
        is_stacked = k.shape == v.shape
        with torch.inference_mode(inference):
            dim = int(form == "interleaved")
            cache = torch.stack([k, v], dim) if is_stacked else torch.cat([k, v], 3)
            cache = cache.to(dtype).view(torch.uint8 if as_bytes and self.design.fp8 else dtype)
            if self.design.mla:
                cache = cache[:, :, 0]
            elif form != "tensor":
                cache = cache.unbind(dim) if is_stacked else cache.split(SIZE, 3)
        self.model.layer.kv_cache, self.needs_inference_mode = cache, inference

    def rebuild(self, how="copy", inference=False, dtype=F32, same_name=False):
        """Save the model, build another, and load that."""
        state = copy.deepcopy(self.model.state_dict())
        self.discard_model(same_name)
        device = torch.device("cpu" if how in ("copy", "assign") else "meta")
        with torch.inference_mode(inference):
            with device, default_dtype(dtype):
                self.model = Model(self.design, self.name)
            if dtype != F32:
                self.model.float()
            if how == "meta, to_empty":
                self.model.to_empty(device="cpu")
            self.model.load_state_dict(state, strict=False, assign="assign" in how)
        self.bind()

    def repickle(self):
        torch.save(self.model, saved := io.BytesIO())
        self.discard_model(same_name=True)
        self.model = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
        self.bind()

    def discard_model(self, same_name):
        self.model, self.compiled = None, {}
        if same_name:
            torch.compiler.reset()
            gc.collect()
        else:
            self.name = fresh_name()

    def load(self, assign=False):
        """A checkpoint, which names nothing that a layer derives."""
        self.account.weights = self.new_weights()
        checkpoint = copy.deepcopy(self.account.weights)
        if self.design.checkpoint_scales:
            self.account.scales, self.account.to_calibrate = list(torch.rand(2) / 9 + 0.02), False
            for name, scale in zip("kv", self.account.scales):
                checkpoint[f"layer.{name}_scale"] = scale.clone()
        with self.mode_of_weights():
            self.model.load_state_dict(checkpoint, strict=False, assign=assign)

    def edit(self, how="in place"):
        self.account.weights = self.new_weights()
        for name, weight in self.account.weights.items():
            path, _, leaf = name.rpartition(".")
            owner = self.model.get_submodule(path)
            with self.mode_of_weights():
                if how == "replace":
                    setattr(owner, leaf, nn.Parameter(weight.clone()))
                else:
                    target = getattr(owner, leaf)
                    (target.data if how == "data" else target.detach()).copy_(weight)

    def mode_of_weights(self):
        tensors = self.model.parameters()
        return torch.inference_mode(any(tensor.is_inference() for tensor in tensors))

    def settle(self):
        for layer in self.model.layers():
            layer.process_weights_after_loading(F32)

    def cast(self, dtype=BF16):
        """There and back, which rounds the model's weights and should round nothing else."""
        with self.mode_of_weights():
            self.model.to(dtype).float()
        self.account.weights = {n: x.to(dtype).float() for n, x in self.account.weights.items()}

    def offload(self):
        state = copy.deepcopy(self.model.state_dict())
        with self.mode_of_weights():
            self.model.to("meta").to_empty(device="cpu").load_state_dict(state)

    # Steps that call it

    def run(self, inputs, backend=None, inference=False, **options):
        if backend is not None and backend not in self.compiled:
            settings = {"backend": backend, "fullgraph": True, "dynamic": True}
            self.compiled[backend] = torch.compile(self.model, **settings)
        mode = torch.inference_mode if inference or self.needs_inference_mode else torch.no_grad
        with mode():
            return self.compiled.get(backend, self.model)(*inputs, **options)

    def inputs(self, count):
        q = torch.randn(count, HEADS, NOPE + ROPE if self.design.mla else SIZE)
        return [q, *(torch.randn(count, *part) for part in self.parts)]

    def profile(self, **how):
        with serving.set_forward_context(None):
            assert not self.run([x / 50 for x in self.inputs(5)], **how)[0].any()

    def fail(self, spoil="slot", **how):
        """A bad batch raises, and changes nothing."""
        batch = serving.AttentionMetadata(ints([0, 2]), ints([2]), self.account.table[:1].clone())
        batch.slot_mapping = self.account.slots(0, 0, 2)
        spoilt = {"slot": batch.slot_mapping, "page": batch.block_table, "length": batch.seq_lens}
        spoilt[spoil][-1] = 10**6
        with serving.set_forward_context(batch), pytest.raises(IndexError):
            self.run([x / 50 for x in self.inputs(2)], **how)

    def call(
        self,
        counts=(3, 1, 0),  # each sequence's new tokens, or None to leave it out
        idle=0,  # sequences with one token and no key
        padding=0,  # tokens in no sequence
        junk=0.0,  # what those two hold
        repeats=1,  # in one context, whose metadata is advanced in place
        ranges=False,
        maxima=False,
        relocate=False,  # the graph first moves one page of the cache
        fill=False,  # it writes the batch's lengths itself
        peek=False,  # and reads the cache at its end
        **how,
    ):
        account, rows = self.account, [n for n, count in enumerate(counts) if count is not None]
        for n in rows:
            if account.lengths[n] + counts[n] * repeats > WIDTH * PAGE:
                account.lengths[n] = 0  # a new request takes its place
        queries = [counts[n] for n in rows] + [1] * idle
        real, total = sum(queries) - idle, sum(queries) + padding
        table = torch.full((len(queries), WIDTH), PAGES - 1, dtype=torch.int32)
        batch = serving.AttentionMetadata(cumulative(queries), ints([0] * len(queries)), table)
        batch.slot_mapping = torch.full((total,), -1)
        if ranges and rows and not self.design.mla:
            batch.mm_prefix_range = {0: [(1, 4)]}
        if maxima:
            batch.max_query_len, batch.max_seq_len = max(queries, default=0), WIDTH * PAGE
        with serving.set_forward_context(batch):
            for _ in range(repeats):
                moves = self.move_a_page() if relocate else None
                slots = [torch.zeros(0, dtype=torch.int64)]
                for row, n in enumerate(rows):
                    before, after = account.lengths[n], account.lengths[n] + counts[n]
                    batch.seq_lens[row], table[row] = after, account.table[n]
                    slots.append(account.slots(n, before, after))
                    account.lengths[n] = after
                batch.slot_mapping[:real] = torch.cat(slots)
                inputs = self.inputs(total)
                for x in inputs:
                    x[real:] = junk
                lengths = (batch.seq_lens, batch.seq_lens.clone()) if fill else None
                if fill:
                    batch.seq_lens.zero_()
                found, seen = self.run(inputs, moves=moves, peek=peek, lengths=lengths, **how)
                self.store(batch.slot_mapping[:real], *(x[:real] for x in inputs[1:]))
                self.check_output(found, batch, rows, inputs)
                if peek:
                    now = [part.float() for part in self.model.paged()]
                    assert all(map(torch.equal, seen, now)), "the graph read an old cache"
                self.check_cache()

    # The account's side of a call

    def move_a_page(self):
        account = self.account
        source, target = int(account.table[0, 0]), account.spare_page
        account.table[0, 0], account.spare_page = target, source
        for stored in account.stored:
            pages = stored.unflatten(0, (PAGES, PAGE))
            pages[target] = pages[source]
        return torch.tensor([[source, target]])

    def scales(self):
        if not self.design.fp8:
            return 1.0, 1.0
        return [self.account.scales[0]] * 2 if self.design.mla else self.account.scales

    def store(self, slots, k, v):
        account = self.account
        if account.to_calibrate and len(slots):
            keys = torch.cat([k, v], 2) if self.design.mla else k
            account.scales = [keys.abs().max() / 200, v.abs().max() / 100]
            account.to_calibrate = False
        for stored, x, scale in zip(account.stored, (k, v), self.scales()):
            stored[slots] = (to_fp8(x, scale, E4M3) if self.design.fp8 else x).double()

    def check_cache(self):
        parts = [x.view(E4M3) if self.design.fp8 else x for x in self.model.paged()]
        found = torch.cat([x.double() for x in parts], -1).flatten()
        assert torch.equal(found, torch.cat(self.account.stored, 2).flatten()), "the cache is wrong"

    def check_output(self, found, batch, rows, inputs):
        # MLA may attend to a long chunk's own tokens before they are rounded to fp8.
        choices = (False, True) if self.design.mla and self.design.fp8 else (False,)
        errors = []
        for unrounded in choices:
            wanted = torch.zeros(len(inputs[0]), HEADS, self.design.value_size, dtype=F64)
            for row, n in enumerate(rows):
                span = slice(*batch.query_start_loc[row : row + 2].tolist())
                ranges = (batch.mm_prefix_range or {}).get(row, [])
                if span.stop > span.start:
                    wanted[span] = self.attend(n, [x[span] for x in inputs], ranges, unrounded)
            assert (found.shape, found.device) == (wanted.flatten(1).shape, wanted.device)
            errors.append((found - wanted.flatten(1)).abs() <= 5e-5 * (1 + wanted.flatten(1).abs()))
        assert any(close.all() for close in errors), "the output is wrong"

    def attend(self, sequence, inputs, ranges, unrounded):
        account, design, (q, *new) = self.account, self.design, inputs
        slots = account.slots(sequence, 0, account.lengths[sequence])
        k, v = (x[slots] * scale for x, scale in zip(account.stored, self.scales()))
        if unrounded:
            k[-len(q) :], v[-len(q) :] = new
        if design.mla:
            both = k[:, 0] @ account.weights["layer.kv_b_proj.weight"].double().T
            both = both.unflatten(1, (HEADS, -1))
            k, v = torch.cat([both[..., :NOPE], v.expand(-1, HEADS, -1)], 2), both[..., NOPE:]

        def keep(p, j):
            seen = (j <= p) & (p - j < (design.window or math.inf))
            for low, high in ranges:
                seen |= (low <= p) & (p <= high) & (low <= j) & (j <= high)
            return seen

        slopes = torch.tensor(SLOPES) if design.alibi else None
        options = {"alibi_slopes": slopes, "s_aux": account.weights.get("sinks"), "keep": keep}
        return dense(q.double(), k, v, softmax_scale=SCALE, **options)[0]


def draw(seed, backend):
    """A design, and steps as (method of `World`, its options, a seed for its tensors)."""
    chance = random.Random(seed)

    def pick(*options):
        return chance.choice(options)

    def flags(*names):
        return {name: chance.random() < 0.35 for name in names}

    def how():
        return {"backend": pick(None, backend)} | flags("inference")

    def call():
        counts = [pick(None, 0, 1, 1, 2, 7, 18) for _ in range(SEQUENCES)]
        batch = {"counts": pick(*[counts] * 7, [None] * SEQUENCES), "repeats": pick(1, 1, 3)}
        batch |= {"idle": pick(0, 0, 2), "padding": pick(0, 0, 3), "junk": pick(0.0, 1e4, math.nan)}
        return batch | flags("ranges", "maxima", "relocate", "fill", "peek") | how()

    def rebuild():
        way = pick("copy", "assign", "meta, assign", "meta, to_empty")
        return {"how": way, "dtype": pick(F32, F32, BF16, F64)} | flags("inference", "same_name")

    forms = "tensor", "pair", "interleaved"
    kinds = {
        "call": call,
        "rebuild": rebuild,
        "bind": lambda: {"form": pick(*forms)} | flags("as_bytes", "inference"),
        "load": lambda: flags("assign"),
        "edit": lambda: {"how": pick("in place", "data", "replace")},
        "cast": lambda: {"dtype": pick(BF16, F16)},
        "fail": lambda: {"spoil": pick("slot", "page", "length")} | how(),
        "profile": how,
        "settle": dict,
        "offload": dict,
        "repickle": dict,
    }
    design = {"mla": pick(False, False, True)}
    design |= {"value_size": pick(SIZE, SIZE, 4)}
    if pick(False, True, True):
        design |= {
            "fp8": True,
            "checkpoint_scales": pick(False, True),
            "calibrate": pick(False, True),
        }
    if not design["mla"]:
        design |= flags("sinks", "alibi", "shared") | {"window": pick(None, None, 5)}
    names = [pick("call", "call", "rebuild", "load", *kinds) for _ in range(pick(3, 6, 9))]
    steps = [(name, kinds[name](), chance.getrandbits(32)) for name in names]
    return Design(**design), [*steps, ("call", {}, 0)]


def play(design, steps):
    torch.compiler.reset()
    torch.manual_seed(0)
    world = World(design)
    with torch._dynamo.config.patch(recompile_limit=64):  # each form of call is a graph
        for name, options, seed in steps:
            torch.manual_seed(seed)
            getattr(world, name)(**options)
