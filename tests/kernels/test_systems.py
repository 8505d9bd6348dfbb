"""As on Windows and macOS, which have no Triton. Windows has no owners of files either."""

import os
import subprocess
import sys

import pytest

NO_TRITON = """
import os, platform, sys
sys.modules["triton"] = None
import torch, torch._dynamo
"""
WINDOWS = "platform.system = lambda: 'Windows'; del os.geteuid, os.getegid"
MACOS_WITHOUT_XCODE = "platform.system = lambda: 'Darwin'; os.environ['PATH'] = ''"


def run(system, script, pytestconfig, **variables):
    command = [sys.executable, "-W", "always", "-c", NO_TRITON + system + script]
    options = {"cwd": pytestconfig.rootpath, "env": os.environ | variables, "text": True}
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_the_cache_trusts_the_users_home_alone(pytestconfig, tmp_path):
    script = """
from pathlib import Path
from attnfuse.kernels import cache
home = Path(os.environ["HOME"])
os.environ["ATTNFUSE_CACHE_DIR"] = str(home / "kernels")
assert cache.store("a", b"1") == cache.lookup("a") == home / "kernels" / "a"
os.environ["ATTNFUSE_CACHE_DIR"] = str(home.with_name("public"))
assert home.with_name("public") not in cache.store("a", b"1").parents
"""
    said = run(WINDOWS, script, pytestconfig, HOME=str(tmp_path.resolve() / "home"))
    assert said.count("RuntimeWarning") == 1 and "it is not in your home" in said


@pytest.mark.parametrize(
    ("system", "reason"),
    [
        pytest.param(WINDOWS, "the C++ kernels cannot be built for Windows", id="Windows"),
        pytest.param(MACOS_WITHOUT_XCODE, "no C++ compiler was found", id="macOS"),
    ],
)
def test_attention_runs_as_stock_does_and_says_why(system, reason, pytestconfig, tmp_path):
    script = """
import attnfuse
from attnfuse import serving
from tests.probes import ops_run
def attend(q):
    return (q @ q.mT).tanh().softmax(-1) @ q
q = torch.randn(1, 2, 9, 16)
assert torch.equal(torch.compile(attend, backend="attnfuse_eager")(q), attend(q))
with ops_run() as names:
    serving.flash_attn_func(q, q, q, causal=True)
assert names["aten::scaled_dot_product_attention"] == 1
"""
    assert reason in run(system, script, pytestconfig, ATTNFUSE_CACHE_DIR=str(tmp_path))
