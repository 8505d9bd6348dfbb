"""From generated source to a loaded library, by way of the disk cache."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from attnfuse.kernels import cache as disk
from attnfuse.kernels.cpu.isa import InstructionSet
from attnfuse.kernels.lowering import Unavailable

TEMPLATES = Path(__file__).parent / "templates"

_INSTALL = "install g++ or clang++ (`apt install g++`, `xcode-select --install`), or set CXX to one"
# No fast-math, and no fused operation that was not asked for: NaN, infinity and rounding matter.
_FLAGS = ("-std=c++17", "-O2", "-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-w")
_LEAN = ("-fno-exceptions", "-fno-rtti", "-fvisibility=hidden", "-fno-stack-protector", "-pipe")
_DIGEST_BYTES = hashlib.sha256().digest_size

# A failure is kept too, or a growing cache would start the compiler at every step.
_libraries: dict[str, ctypes.CDLL | str] = {}


def flags(isa: InstructionSet) -> list[str]:
    return [*_FLAGS, *_LEAN, *isa.flags, f"-DE4M3_OVERFLOW={_e4m3_overflow()}"]


def load(source: str, isa: InstructionSet) -> ctypes.CDLL:
    command = [*_compiler(), *flags(isa)]
    binary = os.stat(command[0])
    parts = (source, _templates(), command, binary.st_size, binary.st_mtime_ns, _system())
    name = f"{isa.name}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:40]}.so"
    if name not in _libraries:
        try:
            path = _intact(name) or disk.store(name, _sealed(name, _build(command, source)))
            _libraries[name] = ctypes.CDLL(str(path))
        except OSError as error:
            _libraries[name] = f"a kernel could not be built or loaded ({error}): {_INSTALL}"
    library = _libraries[name]
    if isinstance(library, str):
        raise Unavailable(library)
    return library


def _compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for program, *options in [named] if named else [["g++"], ["clang++"], ["c++"]]:
        if path := shutil.which(program):
            return [path, *options]
    missing = f"CXX names {named[0]}, which was not found" if named else "no C++ compiler was found"
    raise Unavailable(f"{missing}: {_INSTALL}")


def _build(command: list[str], source: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="attnfuse-") as folder:
        result = Path(folder, "kernel.so")
        files = [f"-I{TEMPLATES}", "-shared", "-fPIC", "-o", str(result), "-x", "c++", "-"]
        done = subprocess.run([*command, *files], input=source.encode(), capture_output=True)
        if done.returncode != 0:
            lines = done.stderr.decode(errors="replace").splitlines()
            reason = next((line for line in lines if "error" in line), " ".join(lines[-1:]))
            raise OSError(f"{command[0]} ended with status {done.returncode}: {reason}")
        return result.read_bytes()


def _sealed(name: str, library: bytes) -> bytes:
    """Loading a truncated library crashes, so each ends with a digest, which loaders ignore."""
    return library + hashlib.sha256(name.encode() + library).digest()


def _intact(name: str) -> Path | None:
    path = disk.lookup(name)
    try:
        content = b"" if path is None else path.read_bytes()
    except OSError:
        return None
    return path if content == _sealed(name, content[:-_DIGEST_BYTES]) else None


@cache
def _templates() -> str:
    texts = [path.read_bytes() for path in sorted(TEMPLATES.glob("*.h"))]
    return hashlib.sha256(b"".join(texts)).hexdigest()


@cache
def _system() -> tuple[str, ...]:
    """With the flags, which name every extension in use, this says where a library can run."""
    return (platform.system(), platform.machine(), *platform.libc_ver())


@cache
def _e4m3_overflow() -> int:
    """PyTorch's cast gave NaN for a number that is too large, and later the largest number."""
    huge = torch.tensor(1e9, dtype=torch.float32, device="cpu")
    return int(huge.to(torch.float8_e4m3fn).view(torch.uint8))
