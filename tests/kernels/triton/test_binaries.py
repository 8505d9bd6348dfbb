"""A growing cache needs few binaries, by Triton's own specialisation. Nothing is compiled."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch


def count_binaries(architecture):
    """In a process where Triton does not interpret."""
    import transformers
    import triton

    import attnfuse.hf  # noqa: F401
    from attnfuse.compat.triton_jit import specialisation
    from attnfuse.kernels import triton as lowering
    from attnfuse.kernels.triton import runtime
    from attnfuse.runtime import lowerings
    from tests.kernels.triton.ahead_of_time import GPUS

    gpu, target = GPUS[architecture]
    driver = mock.Mock(spec=["get_current_target", "get_current_device", "get_current_stream"])
    driver.get_current_target.return_value = gpu
    triton.runtime.driver.set_active(driver)
    sizes = {"hidden_size": 128, "intermediate_size": 64, "vocab_size": 64, "head_dim": 64}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(pad_token_id=0, **sizes, **counts)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="attnfuse")
    model, found = model.to(torch.bfloat16).eval(), set()

    def record(launches, device):
        found.update(specialisation(x.kernel, x.arguments, x.options) for x in launches)

    with (
        mock.patch.object(lowerings, "choose", lambda *_: "triton"),
        mock.patch.object(lowering, "target_for", lambda *_: target),
        mock.patch.object(runtime, "run", record),
    ):
        for length in (20, 32, 100, 1000):
            ids = torch.randint(3, 64, (2, length))
            mask = torch.ones_like(ids)
            mask[0, :3] = 0
            model.generate(ids, attention_mask=mask, max_new_tokens=18, min_new_tokens=18)
    return len(found)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_four_padded_generations_need_at_most_eight(architecture, pytestconfig):
    pytest.importorskip("transformers")
    script = f"from {__name__} import count_binaries; print(count_binaries({architecture!r}))"
    variables = os.environ | {"TRITON_INTERPRET": "0", "ATTNFUSE_PREFER": "attnfuse"}
    options = {"cwd": pytestconfig.rootpath, "env": variables, "text": True}
    assert 2 <= int(subprocess.check_output([sys.executable, "-c", script], **options)) <= 8
