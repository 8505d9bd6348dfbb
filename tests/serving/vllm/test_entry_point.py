"""Without its variable, the plug-in imports nothing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CALL = "import sys, attnfuse_vllm; attnfuse_vllm.register(); print(*sys.modules)"


@pytest.mark.parametrize("variables", [{}, {"ATTNFUSE_VLLM": "0"}])
def test_nothing_is_imported(variables):
    others = {name: value for name, value in os.environ.items() if name != "ATTNFUSE_VLLM"}
    options = {"env": others | variables, "cwd": Path(__file__).parents[3], "text": True}
    modules = subprocess.check_output([sys.executable, "-c", CALL], **options).split()
    assert "attnfuse_vllm" in modules and not {"torch", "attnfuse", "vllm"} & set(modules)
