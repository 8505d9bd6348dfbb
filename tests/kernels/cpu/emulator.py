"""Running kernels as Arm programs under qemu-user, with their tensors carried in a file."""

import ctypes
import hashlib
import shutil
import struct
import subprocess
from pathlib import Path

from attnfuse.kernels import cpu
from attnfuse.kernels.cpu import backward, compiler, isa, kernel, runtime

_COMPILER, _QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
AVAILABLE = bool(shutil.which(_COMPILER) and shutil.which(_QEMU))


def install(monkeypatch, folder):
    storages, addresses = {}, runtime.addresses

    def noting_storages(tensors):
        storages.update({t.data_ptr(): t.untyped_storage() for t in tensors if t is not None})
        return addresses(tensors)

    def build(source, instructions):
        path = folder / hashlib.sha256(source.encode()).hexdigest()
        files = [f"-I{compiler.TEMPLATES}", "-o", path, "-x", "c++", "-"]
        main = Path(__file__).with_name("emulator.cpp").read_text()
        if not path.exists():
            command = [_COMPILER, "-static", *compiler.flags(instructions), *files]
            subprocess.run(command, input=source + main, text=True, check=True)
        return path

    monkeypatch.setattr(kernel, "chosen", lambda: isa.INSTRUCTION_SETS["neon"])
    monkeypatch.setattr(compiler, "load", build)
    monkeypatch.setattr(runtime, "entry_point", lambda path: lambda *a: _run(path, storages, *a))
    for module in (cpu, backward):
        monkeypatch.setattr(module, "addresses", noting_storages)


def _run(program, storages, call, numbers):
    pointers = struct.unpack(f"{len(call) // 8}Q", call)[2:]
    used = {storages[p].data_ptr(): storages[p].nbytes() for p in pointers if p}
    image, starts = bytearray(32 + 8 * len(pointers)) + numbers, {}
    for address, size in used.items():
        image += bytes(-len(image) % 64)
        starts[address] = len(image)
        image += ctypes.string_at(address, size)
    bases = [p and storages[p].data_ptr() for p in pointers]
    offsets = [p and starts[base] + p - base for p, base in zip(pointers, bases)]
    struct.pack_into(f"{4 + len(offsets)}q", image, 0, len(offsets), 0, 0, 1, *offsets)

    file = program.with_suffix(".call")
    file.write_bytes(image)
    subprocess.run([_QEMU, program, file], check=True)
    image = file.read_bytes()
    for address, size in used.items():
        ctypes.memmove(address, image[starts[address] :], size)
    storages.clear()
    return runtime.Status(*struct.unpack_from("2q", image))
