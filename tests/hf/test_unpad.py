"""`unpad=True`: real places are stock's, padded places are zero, and no layer computes padding."""

import copy

import pytest
import torch
import transformers
from torch import nn

import attnfuse.hf
from tests.hf.models import CACHE, causal_lm, enabled, t5
from tests.probes import fused, graphs_compiled, ops_run

pytestmark = pytest.mark.skipif(
    transformers.__version__ < "5", reason="its encoders lack the interface"
)
SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2, "pad_token_id": 0}
SIZES |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TOKENS = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
EXTRAS = {"modernbert": {"local_attention": 4, **TOKENS}, "distilbert": {"hidden_dim": 96}}
MASK = torch.tensor([[1] * 9, [1] * 4 + [0] * 5, [1, 0, 0, 1, 1, 0, 1, 1, 1], [1] + [0] * 8])
REAL = MASK.bool()
IDS = torch.randint(2, 128, MASK.shape, generator=torch.Generator().manual_seed(1)) * MASK


def encoder(family="bert", attention="sdpa", kind=transformers.AutoModel):
    config = transformers.AutoConfig.for_model(family, **SIZES | EXTRAS.get(family, {}))
    return kind.from_config(config, attn_implementation=attention).eval()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "family, attention",
    [
        *(("bert", attention) for attention in ("sdpa", "eager", "attnfuse")),
        *((family, "sdpa") for family in ("roberta", "distilbert", "modernbert")),
    ],
)
@torch.no_grad()
def test_real_places_are_stocks_and_the_others_zero(family, attention, preference):
    model = encoder(family, attention)
    ours = enabled(model, unpad=True)
    found, expected = (x(IDS, MASK, output_hidden_states=True) for x in (ours, model))
    for hidden, its in zip(
        (found[0], *found.hidden_states), (expected[0], *expected.hidden_states)
    ):
        assert_close(hidden[REAL], its[REAL])
        assert not hidden[~REAL].any()
    assert_close(ours(IDS[:1])[0], model(IDS[:1])[0])
    assert graphs_compiled() == 0


@torch.no_grad()
def test_no_layer_computes_padding():
    ours, shapes = enabled(encoder(), unpad=True), set()
    for layer in ours.encoder.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_pre_hook(lambda layer, args: shapes.add(args[0].shape[:2]))
    with ops_run() as names:
        ours(IDS, attention_mask=MASK)
    assert shapes == {(1, MASK.sum().item())} and fused(names) == 2


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_gradients(is_checkpointed):
    model = encoder(kind=transformers.AutoModelForSequenceClassification).train()
    ours = enabled(model, unpad=True)
    assert ours.training
    if is_checkpointed:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    for each in (ours, model):
        each(IDS, MASK, labels=torch.tensor([0, 1, 1, 0])).loss.backward()
    assert_close(*([weight.grad for weight in x.parameters()] for x in (ours, model)))


class Mixing(nn.Module):
    """It starts as the identity, as an adapter does."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.weight * x.roll(1, 1)


class Placed(nn.Module):
    def forward(self, x):
        return x + torch.arange(x.shape[1])[:, None] * x / 100


class MeanOfAll(nn.Module):
    def forward(self, x):
        return x.mean(1)


def bert_with(path, module):
    model = encoder()
    model.set_submodule(path, module)
    return model


REFUSED = {
    "BertLayer mixes tokens other than by attention": lambda: bert_with(
        "encoder.layer.1.output.dropout", Mixing()
    ),
    "BertLayer computes on its tokens' places": lambda: bert_with(
        "encoder.layer.0.output.dropout", Placed()
    ),
    "BertModel: the code around its blocks": lambda: bert_with("pooler", MeanOfAll()),
    "ConvBertLayer does not mix tokens by": lambda: encoder("convbert", "eager"),
    "LlamaForCausalLM: it is not an encoder": lambda: causal_lm("llama", "sdpa"),
    "GPT2LMHeadModel: it is not an encoder": lambda: causal_lm("gpt2", "sdpa", use_cache=False),
    "T5ForConditionalGeneration: it is not an encoder": t5,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_that_packing_would_change_is_refused_by_name(message):
    model = REFUSED[message]()
    kinds = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        attnfuse.hf.enable(model, unpad=True)
    assert [type(module) for module in model.modules()] == kinds


@torch.no_grad()
def test_a_copy_unpads_and_enabling_again_ends_it():
    model = encoder()
    ours = copy.deepcopy(enabled(enabled(model), unpad=True))
    assert not ours(IDS, MASK)[0][~REAL].any()
    assert_close(attnfuse.hf.enable(ours)(IDS, MASK)[0], model(IDS, MASK)[0])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("row", [[0] * 5 + [1] * 4, [0] * 9], ids=["left", "empty"])
@torch.no_grad()
def test_a_padded_first_place_is_pooled_as_in_stock(row, attention):
    model, mask = encoder(attention=attention), torch.tensor([*MASK[:3].tolist(), row])
    found, expected = (x(IDS, mask) for x in (enabled(model, unpad=True), model))
    assert_close(found.pooler_output, expected.pooler_output)
    assert_close(found[0][:, 0], expected[0][:, 0])


@torch.no_grad()
def test_an_encoder_that_fills_a_cache_is_packed_and_its_cache_is_not():
    sizes = SIZES | {"head_dim": 16, "use_bidirectional_attention": True, "use_cache": True}
    config = transformers.AutoConfig.for_model("gemma3_text", **sizes)
    model = transformers.AutoModel.from_config(config).eval()
    ours, shapes = enabled(model, unpad=True), []
    ours.layers[0].mlp.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2]))
    found, expected = (x(IDS, MASK) for x in (ours, model))
    assert shapes == [(1, MASK.sum().item())]
    assert_close(found[0][REAL], expected[0][REAL])
    for layers in zip(found[CACHE].layers, expected[CACHE].layers, strict=True):
        assert_close(*(x.keys.transpose(1, 2)[REAL] for x in layers))
