"""The avx512_bf16 kernels on a CPU that lacks only the two bf16 instructions."""

import shutil

from attnfuse.kernels.cpu import compiler, isa, kernel

_SET = isa.INSTRUCTION_SETS["avx512_bf16"]
AVAILABLE = _SET.needs - isa._features() == {"avx512_bf16"}

# Each goes at the start of its function in vector.h.
_BODIES = {
    "INLINE void add_pairs(vf& sum, vf a, vf b) {": """
  sum = fma(vf(vu(a) & 0xFFFF0000), vf(vu(b) & 0xFFFF0000), sum);
  sum = fma(vf(vu(a) << 16), vf(vu(b) << 16), sum);
  return;""",
    "INLINE vf pack_pairs(vf a, vf b) {": """
  auto round = [](vf x) {
    vu word = x == x ? vu(x) + 0x7FFF + (vu(x) >> 16 & 1) : vu(x) | 0x400000;
    return __builtin_convertvector(word >> 16, Vector<u16>);
  };
  return vf(join<u16, W>(round(a), round(b), Indices<2 * W>{}));""",
}


def install(monkeypatch, folder):
    templates = shutil.copytree(compiler.TEMPLATES, folder / "templates")
    text = (templates / "vector.h").read_text()
    for head, body in _BODIES.items():
        assert head in text
        text = text.replace(head, head + body)
    (templates / "vector.h").write_text(text)
    digest = compiler._templates() + repr(_BODIES)
    monkeypatch.setattr(compiler, "_templates", lambda: digest)
    monkeypatch.setattr(compiler, "TEMPLATES", templates)
    monkeypatch.setattr(kernel, "chosen", lambda: _SET)
