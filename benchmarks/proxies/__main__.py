"""Print the figures as JSON."""

import json

import triton

import attnfuse  # noqa: F401  (a bare checkout has no entry point)
from benchmarks.proxies import driver, loops, steps

driver.install()
kernels = {
    "forward": loops.measure(),
    "soft cap": loops.measure(lambda scores: 30 * (scores / 30).tanh()),
    "backward": loops.measure(backward=True),
}
figures = {
    "triton": triton.__version__,
    **{name: [loop._asdict() for loop in found] for name, found in kernels.items()},
    "programs": steps.programs_per_useful_one(),
    "binaries": steps.binaries(),
    **dict(zip(("kvcache microseconds", "kvcache launches"), steps.append_and_decode())),
    **dict(
        zip(("new length microseconds", "old length microseconds"), steps.new_and_old_lengths())
    ),
}
print(json.dumps(figures))
