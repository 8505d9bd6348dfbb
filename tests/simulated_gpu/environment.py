"""Building the stand-ins for NVIDIA's libraries, and the variables that make a process use them."""

import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
from pathlib import Path

from filelock import FileLock

SOURCES = Path(__file__).with_name("native")
ROOT = Path(__file__).parents[2]
_FLAGS = ("-std=c++20", "-O2", "-shared", "-fPIC", "-ffp-contract=off", "-fopenmp-simd")
# Each of these would otherwise hand a simulated binary, or a check that it passed, to a real GPU.
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "ATTNFUSE_CACHE_DIR")


def variables(capability):
    """The environment of a process on the simulated GPU."""
    folder = _folder()
    libraries = [_built("libcuda.cpp", folder / "libcuda.so.1", _driver_headers())]
    if headers := _runtime_headers():
        libraries.append(_built("libcudart.cpp", folder / "runtime.so", headers, _driver_headers()))
    return {
        **os.environ,
        **{name: str(folder / f"sm_{capability}" / name.lower()) for name in CACHES},
        "SIMULATED_GPU": str(capability),
        "LD_PRELOAD": ":".join(map(str, libraries)),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_INTERPRET": "0",
        # Inductor's worker processes and its own launcher would not know of the simulator.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",
        "TORCHINDUCTOR_USE_STATIC_TRITON_LAUNCHER": "0",
    }


def _folder():
    """One for each version of the sources and of the packages, so nothing stale is used."""
    versions = [importlib.metadata.version(name) for name in ("torch", "triton")]
    sources = [path.read_bytes() for path in sorted(SOURCES.rglob("*.*"))]
    digest = hashlib.sha256(repr((sources, versions, platform.node())).encode()).hexdigest()
    folder = ROOT / "build" / "simulated-gpu" / digest[:16]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _built(source, library, *headers):
    with FileLock(f"{library}.lock"):
        if not library.exists():
            draft = library.with_suffix(".draft")
            options = [*_FLAGS, "-march=native", f"-Wl,-soname,{library.name}"]
            options += [f"-I{folder}" for folder in headers]
            subprocess.run(["g++", *options, SOURCES / source, "-o", draft], check=True)
            draft.rename(library)
    return library


def _driver_headers():
    return Path(importlib.util.find_spec("triton").origin).with_name("backends") / "nvidia/include"


def _runtime_headers():
    """A CUDA build of PyTorch brings them."""
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    if not (packages / "torch/lib/libtorch_cuda.so").exists():
        return None
    if not (headers := packages / "nvidia/cu13/include").exists():
        raise RuntimeError("the simulated GPU needs a build of PyTorch for the CPU or for CUDA 13")
    return headers
