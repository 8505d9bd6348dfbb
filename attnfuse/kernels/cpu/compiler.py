"""From generated source to a loaded library, by way of the disk cache."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable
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
_WORK = {
    "forward": "attention",
    "update": "cache write",
    "summary": "mask summary",
    "linear": "linear layer",
}
_DIGEST_BYTES = hashlib.sha256().digest_size

# A failure is kept too, or a growing cache would start the compiler at every step.
_libraries: dict[str, ctypes.CDLL | str] = {}
_files: dict[ctypes.CDLL, Path] = {}
before_build: list[Callable[[], None]] = []  # each is called when the compiler is about to start


def flags(isa: InstructionSet) -> list[str]:
    return [*_FLAGS, *_LEAN, *isa.flags, f"-DE4M3_OVERFLOW={_e4m3_overflow()}"]


def load(source: str, isa: InstructionSet) -> ctypes.CDLL:
    """An entry is named by the kernel, and then by who built it. With no compiler, any will do."""
    _require_system()
    # A sanitizer's build cannot be loaded without its runtime, so it counts as another kernel.
    sanitizers = re.findall(r"-fsanitize=\S+", os.environ.get("CXX", ""))
    kernel = f"{isa.name}-{_digest(source, _templates(), flags(isa), sanitizers, _system()[:3])}"
    try:
        command = [*_compiler(), *flags(isa)]
    except Unavailable as missing:
        return _built_elsewhere(kernel, source, isa, str(missing))
    binary = os.stat(command[0])
    name = f"{kernel}-{_digest(command, binary.st_size, binary.st_mtime_ns, _system())[:16]}.so"
    if name not in _libraries:
        try:
            path = _intact(name) or disk.store(name, _sealed(name, _build(command, source)))
            _libraries[name] = _open(path)
        except OSError as error:
            _libraries[name] = f"a kernel could not be built or loaded ({error}): {_INSTALL}"
    return _loaded(name)


def require_any_kernel(isa: InstructionSet) -> None:
    """Raises Unavailable if no kernel can be built, and none has been built elsewhere."""
    _require_system()
    if not disk.names(isa.name):
        _compiler()


def copy_loaded(folder: Path) -> list[Path]:
    """Make a cache of the kernels that this process has run."""
    files = [_files[_loaded(name)] for name in _libraries]  # raises for one that failed
    return [disk.copy_to(folder, file) for file in files]


def _require_system() -> None:
    if platform.system() == "Windows":
        raise Unavailable("the C++ kernels cannot be built for Windows; under WSL they can")


def _built_elsewhere(kernel: str, source: str, isa: InstructionSet, reason: str) -> ctypes.CDLL:
    if kernel not in _libraries:
        problem = f"is not in {disk.folder()}"
        for path in filter(None, map(_intact, disk.names(kernel))):
            try:
                _libraries[kernel] = _open(path)
                return _loaded(kernel)
            except OSError as error:  # perhaps built for a newer C library
                problem = f"cannot be loaded ({error})"
        _libraries[kernel] = message = f"{_described(source)} {kernel} {problem}, and {reason}"
        if disk.names(isa.name):  # running unfused is reported once, but each gap needs filling
            advice = (
                "To add it, call attnfuse.fill_cache with such inputs where there is a compiler"
            )
            warnings.warn(f"attnfuse: {message}. {advice}", RuntimeWarning, stacklevel=2)
    return _loaded(kernel)


def _described(source: str) -> str:
    """By the template on its first line."""
    template = source.split('"', 2)[1].removesuffix(".h")
    return f"the {_WORK.get(template, template)} kernel"


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def _open(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    _files[library] = path
    return library


def _loaded(name: str) -> ctypes.CDLL:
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
    for announce in before_build:
        announce()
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
