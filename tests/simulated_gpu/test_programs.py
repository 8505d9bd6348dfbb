"""Hand-written attention on CUDA tensors, with default settings: spellings, training and export."""

import copy

import pytest
import torch
from torch import nn

import attnfuse
from tests.simulated_gpu import CAPABILITY

if not (CAPABILITY and torch.cuda.is_available()):
    pytest.skip("`make test-cuda` runs these", allow_module_level=True)

from tests.compare import agree, assert_same, assert_same_gradients
from tests.passes.recognise.spellings import MATCHES, inputs_for
from tests.simulated_gpu import graphs
from tests.simulated_gpu.kernels_run import HAS_KERNELS, fused_kernels_in
from tests.test_export import SHAPES, Cached, Causal, inputs

pytestmark = pytest.mark.usefixtures("default_settings")


@pytest.mark.parametrize("rule", MATCHES)
def test_a_spelling(rule):
    function, sites = MATCHES[rule]
    with torch.device("cuda"):
        again = agree(function, *inputs_for(function), backend="attnfuse")
        if HAS_KERNELS:
            assert sum(fused_kernels_in(again)) == sites


class Block(nn.Module):
    def __init__(self, cap):
        super().__init__()
        self.project, self.cap = nn.Linear(32, 3 * 2 * 32), cap

    def forward(self, x):
        q, k, v = self.project(x).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / 4
        if not self.cap:
            return scores.softmax(-1) @ v
        scores = (scores / self.cap).tanh() * self.cap
        position = torch.arange(x.shape[1], device=x.device)
        return scores.masked_fill(position > position[:, None], -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize("cap", [None, 2.0])
def test_training_under_autocast_in_cuda_graphs(cap):
    """PyTorch has a fused kernel for the plain block, and none for a soft cap."""
    stock = Block(cap).cuda()
    ours = copy.deepcopy(stock)
    compiled = torch.compile(ours, backend="attnfuse", mode="reduce-overhead")

    def gradients(model, x):
        with torch.autocast("cuda", torch.float16):
            loss = model(x).float().square().sum()
        return [found.clone() for found in torch.autograd.grad(loss, list(model.parameters()))]

    graphs.replays.clear()
    for step in range(4):
        x = torch.randn(2, 70, 32, device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_gradients(gradients(compiled, x), gradients(stock, x), torch.float16)
        if step == 0:
            ours_ran, pytorchs_ran = fused_kernels_in(lambda: gradients(compiled, x))  # noqa: B023
            assert (bool(ours_ran), bool(pytorchs_ran)) == (bool(cap) and HAS_KERNELS, not cap)
    assert graphs.replays


@pytest.mark.parametrize("kind", [Causal, Cached])
def test_an_exported_model(kind, tmp_path):
    with torch.device("cuda"), torch.no_grad():
        model = kind().eval()
        program = attnfuse.export(copy.deepcopy(model), inputs(9), dynamic_shapes=SHAPES)
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    with torch.device("cuda"), torch.no_grad():
        for args in (inputs(70), inputs(3, start=70)):
            assert_same(loaded(*args), model(*args))
        assert_same(list(loaded.buffers()), list(model.buffers()))
        if HAS_KERNELS:
            assert sum(fused_kernels_in(lambda: loaded(*args))) == 1
