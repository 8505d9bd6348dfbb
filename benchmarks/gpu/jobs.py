"""A step's jobs, each in a process of its own, since a fault on a GPU ends a process's use of it.

Jobs compile side by side under a shared lock, and take it exclusively to time.
"""

import contextlib
import fcntl
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any


def write_json(path: Path, content: Any) -> None:
    """At once, so that a process that is cut off leaves a whole file."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(content, indent=1) + "\n")
    draft.replace(path)


class Pool:
    """`<out>/<step>.json` holds the results, and `<out>/<step>/` each job's, with its log."""

    def __init__(self, step: str, out: Path, workers: int, only: str) -> None:
        self.step, self.out, self.workers, self._only = step, out, workers, only
        self.results: dict[str, dict[str, Any]] = {}
        (out / step).mkdir(parents=True, exist_ok=True)

    def run(self, names: Iterable[str], seconds: float, each: float) -> None:
        """`each` limits one job, whose compiling would hold up the others' timing."""
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(self.workers) as threads:
            chosen = [name for name in names if re.search(self._only, name)]
            running = {threads.submit(self._run, name, deadline, each): name for name in chosen}
            for done in as_completed(running):
                name = running[done]
                self.results[name] = result = done.result()
                write_json(self.out / f"{self.step}.json", self.results)
                print(f"{self.step}, {name}: {result.get('error', 'done')}", flush=True)

    def _run(self, name: str, deadline: float, each: float) -> dict[str, Any]:
        path, start = self.out / self.step / f"{name.replace(' ', '-')}.json", time.monotonic()
        if start >= deadline:
            return {"error": "there was no time left to start it"}
        write_json(path, {})
        command, log = (
            [sys.executable, "-m", __name__, self.step, name, path],
            path.with_suffix(".log"),
        )
        with log.open("w") as file:
            child = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
        try:
            while child.poll() is None and time.monotonic() < deadline:
                if time.monotonic() > start + each and "compiled" not in json.loads(
                    path.read_text()
                ):
                    break
                time.sleep(0.2)
            error = {None: "stopped for time", 0: None}.get(child.poll(), f"failed: see {log}")
        finally:  # with its compilers
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        return json.loads(path.read_text()) | ({"error": error} if error else {})


class Job:
    """A job's own side."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.out, self._path = name, path.parent.parent, path
        self._results: dict[str, Any] = {}
        self._lock = os.open(path.parent, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def record(self, **results: Any) -> None:
        self._results |= results
        write_json(self._path, self._results)

    def wait_until_alone(self) -> None:
        self.record(compiled=True)
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        fcntl.flock(self._lock, fcntl.LOCK_EX)


if __name__ == "__main__":
    job = Job(sys.argv[2], Path(sys.argv[3]))
    importlib.import_module(f"benchmarks.gpu.{sys.argv[1]}").work(job)
