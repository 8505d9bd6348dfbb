"""Step 1: the tests marked `gpu`, dealt out between the jobs."""

from typing import Any

import pytest

from benchmarks.gpu.jobs import Job, Pool
from benchmarks.gpu.timing import REHEARSAL

_FILES = ["tests/kernels/triton/test_gpu.py"]
if not REHEARSAL:  # the others run in the interpreter with every `make test`
    _FILES = ["tests/kernels/triton", "tests/test_backend.py", "tests/serving/ops"]


def direct(pool: Pool) -> None:
    pool.run([f"part {n + 1} of {pool.workers}" for n in range(pool.workers)], 400, 400)


class _Part:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._outcomes: dict[str, str] = {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        _, part, _, parts = self._job.name.split()
        items[:] = items[int(part) - 1 :: int(parts)]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._outcomes[report.nodeid] = report.outcome
            self._job.record(tests=self._outcomes)
        if report.failed:  # now, since the summary may never come
            print(report.longreprtext, flush=True)


def work(job: Job) -> None:
    chosen = ["-m", "gpu and not slow", "-k", "not (cpu or reference)", *_FILES]
    raise SystemExit(pytest.main(["-q", "-p", "no:cacheprovider", *chosen], [_Part(job)]))
