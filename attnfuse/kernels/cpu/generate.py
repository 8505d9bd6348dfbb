"""A program as one C++ file: its structs, and an entry point that hands them to a template."""

from collections.abc import Sequence

from attnfuse.ir.build import axis
from attnfuse.ir.expr import TRUE
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import SUMMARY_ROWS, Program, Store, Summary, Update
from attnfuse.ir.transforms.checks import checks
from attnfuse.kernels.cpu.addresses import ENTRY, LANE, ROW
from attnfuse.kernels.cpu.arguments import Arguments
from attnfuse.kernels.cpu.checks import check_struct
from attnfuse.kernels.cpu.isa import InstructionSet
from attnfuse.kernels.cpu.printer import Struct, element_type, product
from attnfuse.kernels.cpu.sites import SUMMARY

_FILE = """\
#include "{template}.h"

namespace attnfuse {{
namespace {{

{structs}

}}  // namespace

extern "C" __attribute__((visibility("default")))
Status run(const Call* call, const i64* numbers) {{
  Arguments arguments{{call->tensors(), numbers}};
  Status status = verify<{checks}>(arguments);
  return status.code ? status : Status{{{template}<{names}>(arguments, call->threads)}};
}}

}}  // namespace attnfuse
"""


def source_file(
    template: str,
    structs: list[Struct],
    program: Program,
    arguments: Arguments,
    isa: InstructionSet,
) -> str:
    verifiers = [
        check_struct(f"Check{n}", check, program, arguments, isa.lanes)
        for n, check in enumerate(checks(program))
    ]
    text = "\n\n".join(struct.text() for struct in structs + verifiers)
    return file_text(template, [s.name for s in structs], text, [s.name for s in verifiers])


def file_text(
    template: str, types: Sequence[str], structs: str = "", verifiers: Sequence[str] = ()
) -> str:
    names, checks = ", ".join(types), ", ".join(verifiers)
    return _FILE.format(template=template, structs=structs, checks=checks, names=names)


def summary_struct(summary: Summary, arguments: Arguments, isa: InstructionSet) -> Struct:
    depths = dict.fromkeys(summary.batch, ENTRY) | dict.fromkeys(summary.rows, ROW)
    struct = Struct("Program", arguments, isa.lanes, depths | {summary.key: LANE})
    row = struct.stage(
        "Row", "row", summary.rows, struct.stage("Entry", "entry", summary.batch, None)
    )
    struct.constant("i64", "MOST_BLOCKS", SUMMARY_ROWS)
    struct.returns("entries", product(one.size for one in summary.batch))
    struct.returns("rows", product(one.size for one in summary.rows))
    struct.returns("keys", summary.key.size)
    struct.returns("visible", summary.visible, row, summary.key)
    struct.returns("unmasked", summary.unmasked, row, summary.key)
    struct.function("u8* result").add(f"return tensor<u8>({arguments.positions[SUMMARY]});")
    return struct


def update_structs(update: Update, arguments: Arguments, isa: InstructionSet) -> list[Struct]:
    return [_store(f"Store{n}", store, arguments, isa) for n, store in enumerate(update.stores)]


def _store(name: str, store: Store, arguments: Arguments, isa: InstructionSet) -> Struct:
    *outer, lane = store.axes or [axis("once", 1)]
    struct = Struct(name, arguments, isa.lanes, dict.fromkeys(outer, ENTRY) | {lane: LANE})
    entry = struct.stage("Entry", "entry", outer, None)
    struct.returns("entries", product(one.size for one in outer))
    struct.returns("length", lane.size)

    body = struct.function("void store", entry, lane)
    target, value, when = body.take(store.target, store.value, store.when)
    uniform = body.lanes.is_scalar(when)
    if uniform and when is not TRUE:
        body.add(f"if (!{body.value(when)}) return;")
    if store.value.op == Op.LOAD and value.value.dtype == target.value.dtype:
        raw = body.raw(value)
    else:
        raw = f"narrow<{element_type(target.value)}>({body.vector(value)})"
    if uniform:
        body.add(f"write({body.place(target)}, {raw}, n);")
    else:
        offsets, chosen = body.vector(target.args[0]), body.vector(when)
        body.add(f"write({body.pointer(target)}, {offsets}, {raw}, n, {chosen});")
    return struct
