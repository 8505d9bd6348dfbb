"""Compile what a call would launch, for a GPU that is not there.

    python -m tests.kernels.triton.ahead_of_time sm_90 prefill-128 paged-decode

prints a line of JSON for each job. The lowering runs as usual, down to Triton's own binding and
specialisation of the arguments; only the driver is a stand-in. This needs a process in which
Triton does not interpret.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from attnfuse.ir.program import Site, Summary
from attnfuse.ir.transforms.scales import unscaled
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.kernels import triton as lowering
from attnfuse.kernels.geometry import bind
from attnfuse.kernels.lowering import Seeds
from attnfuse.kernels.triton import runtime
from attnfuse.kernels.triton.target import Target
from tests.kernels.triton.jobs import JOBS

GPUS = {
    "sm_80": (GPUTarget("cuda", 80, 32), Target("sm_80", 108)),
    "sm_86": (GPUTarget("cuda", 86, 32), Target("sm_86", 82)),
    "sm_90": (GPUTarget("cuda", 90, 32), Target("sm_90", 132, converts_fp8=True)),
    "sm_100": (GPUTarget("cuda", 100, 32), Target("sm_100", 148, converts_fp8=True)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Target("gfx942", 304)),
}


def launches(job, target):
    """Every launch of a job, in order."""
    program, tensors, ints, backward = job
    program = unscaled(program) if isinstance(program, Site) else program
    geometry, found = bind(program, tensors, ints), []
    with (
        mock.patch.object(lowering, "target_for", lambda *_: target),
        mock.patch.object(runtime, "run", lambda launches, _: found.extend(launches)),
    ):
        if isinstance(program, Site):
            _call_site(program, geometry, tensors, backward)
        elif isinstance(program, Summary):
            lowering.summary(program, geometry)(tensors, _bytes(program, geometry))
        else:
            lowering.update(program, geometry)(tensors)
    return found


def _bytes(summary, geometry):
    if summary is None:
        return None
    return torch.empty(summary.shape(geometry.ints), dtype=torch.uint8, device=geometry.device)


def _call_site(site, geometry, tensors, backward):
    summary = _bytes(visibility(site).summary, geometry)
    out = torch.empty(site.out.sizes(geometry.ints), dtype=site.dtype, device=geometry.device)
    stats = torch.empty([2, *site.stats.sizes(geometry.ints)], device=geometry.device)
    if not backward:
        return lowering.attention(site, geometry)(tensors, summary, out, stats)
    wanted = {o: t for o, t in zip(site.operands, tensors) if t.is_floating_point()}
    gradients = lowering.gradients(site, geometry, tuple(wanted))
    return gradients(tensors, summary, Seeds(out, stats, out, stats[1:]))


def describe(launch):
    binary = runtime.build(launch)
    code = binary.asm["ptx" if "ptx" in binary.asm else "amdgcn"]
    buffers = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", binary.asm["ttgir"])
    return {
        "kernel": binary.name,
        "shared": binary.metadata.shared,
        "spilled": _spilled(binary),
        "wgmma": "wgmma.mma_async" in code,
        "pipelined": sum(int(depth) > 1 for depth in buffers) if "cp.async" in code else 0,
        "tma": "cp.async.bulk.tensor" in code,
        "tf32": bool(re.search(r"mma.*\.tf32|mfma.*xf32", code)),
        "asserts": "__assertfail" in code,
        "atomics": "tt.atomic_rmw" in binary.asm["ttir"],
    }


def _spilled(binary):
    if "amdgcn" in binary.asm:
        return int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", binary.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def main(architecture, *names):
    gpu, target = GPUS[architecture]
    driver = mock.Mock(spec=["get_current_target", "get_current_device", "get_current_stream"])
    driver.get_current_target.return_value = gpu
    triton.runtime.driver.set_active(driver)
    for name in names:
        binaries = [describe(launch) for launch in launches(JOBS[name](), target)]
        print(json.dumps({name: binaries}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
