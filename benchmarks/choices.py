"""Measure this CPU's row of the table of choices, and write it into the table."""

import json

import torch

from attnfuse.runtime import choices, timing

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def main() -> None:
    device, measured = torch.device("cpu"), dict[str, dict[str, float]]()
    for dtype in _DTYPES:
        for work in ("prefill", "decode", "training", "wide prefill", "wide training"):
            kind, column = choices.row_and_column(device, dtype, work)
            ratio, row = (
                round(timing.worst_ratio(device, dtype, work), 2),
                measured.setdefault(kind, {}),
            )
            print(f"{kind}, {work}, {dtype}: {ratio}", flush=True)
            row[column] = max(ratio, row.get(column, 0))
    table = json.loads(choices.TABLE.read_text()) | measured
    choices.TABLE.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
