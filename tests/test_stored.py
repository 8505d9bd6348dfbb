"""What earlier releases stored still opens and runs, and a new pickle names only public names.

`stored/write.py` wrote the files, with the release that each is named after.
"""

import inspect
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from attnfuse import serving
from attnfuse.errors import ProgramError
from attnfuse.ir import text
from tests.serving.oracle import fresh_name
from tests.serving.prompts import Block, attention, metadata
from tests.stored import write

STORED = Path(__file__).parent / "stored"


@pytest.fixture(autouse=True)
def reference(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")


def programs_in(exported):
    firsts = (node.args[0] for node in exported.graph.nodes if node.args)
    return [first for first in firsts if isinstance(first, str)]


@pytest.mark.parametrize("name", ["sites", "training"])
def test_an_exported_program_of_version_1(name):
    exported = torch.export.load(STORED / f"{name}-1.pt2")
    programs = programs_in(exported)
    assert all(program.startswith("version(1); ") for program in programs)
    assert all(any(word in p for p in programs) for word in ("softmax=False", "stats="))
    inputs = [torch.randn(1, 2, 9, 16, requires_grad=name == "training") for _ in "qkv"]
    found, expected = exported.module()(*inputs), write.Sites()(*inputs)
    torch.testing.assert_close(found, expected)
    if name == "training":
        seeds = [torch.randn_like(result) for result in expected]
        gradients = (torch.autograd.grad(results, inputs, seeds) for results in (found, expected))
        torch.testing.assert_close(*gradients)


def test_a_program_with_no_version_is_refused():
    program = programs_in(torch.export.load(STORED / "sites-1.pt2"))[0]
    with pytest.raises(ProgramError, match="does not start with its version"):
        text.loads(program.removeprefix("version(1); "))


def test_layers_specs_and_ops_of_the_first_release():
    saved = torch.load(STORED / "layers-0.1.pt", weights_only=False)
    assert saved["config"] == serving.CacheConfig(block_size=4, cache_dtype="fp8")
    assert saved["op"] is serving.flash_attn_varlen_func
    for layer, spec, inputs, expected in saved["cases"]:
        layer.to("cpu").load_state_dict(layer.state_dict())
        assert layer.get_kv_cache_spec() == spec
        layer.kv_cache = torch.zeros(spec.shape(2), dtype=spec.dtype)
        with serving.set_forward_context(saved["metadata"]):
            torch.testing.assert_close(layer(*inputs), expected)


def names_in(pickled):
    """attnfuse's names that a pickle holds, and what it loads as."""
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    loaded = Recorder(io.BytesIO(pickled)).load()
    return {name for name in names if name.startswith("attnfuse")}, loaded


PUBLIC = {f"attnfuse.serving.{name}" for name in serving.__all__}


@pytest.mark.parametrize("release", ["d37db27", "c69909b"])
@torch.no_grad()
def test_a_model_of_layers_goes_on_decoding_and_can_be_stored_again(release):
    def check():
        with serving.set_forward_context(step):
            for name, (inputs, expected) in cases.items():
                torch.testing.assert_close(model.get_submodule(name)(*inputs), expected)

    model, step, cases = torch.load(STORED / f"layers-{release}.pt", weights_only=False)
    check()
    assert model.state_dict().keys() == write.layers(fresh_name()).state_dict().keys()
    model.to("cpu")
    saved = io.BytesIO()
    torch.save(model, saved)
    model = None
    saved.seek(0)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(saved)
    assert {name for name in names if name.startswith("attnfuse")} <= PUBLIC
    saved.seek(0)
    model = torch.load(saved, weights_only=False)
    check()
    model.sinks = nn.Parameter(torch.randn(4))
    assert torch.equal(model.sunk.state().sinks, model.sinks)


def test_a_pickle_names_only_public_names():
    members = [getattr(serving, name) for name in serving.__all__]
    members = [x for x in members if inspect.isclass(x) or inspect.isfunction(x)]
    late = attention(alibi_slopes=torch.empty(4, device="meta"))
    pickled = pickle.dumps([members, Block(), late, late.get_kv_cache_spec(), metadata()])
    del late
    names, loaded = names_in(pickled)
    assert names <= PUBLIC and loaded[0] == members and len(members) > 30
