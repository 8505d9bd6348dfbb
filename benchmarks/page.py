"""Results as Markdown tables and plots, each in its own place on a page."""

import re
from pathlib import Path

from benchmarks.machine import Machine
from benchmarks.race import OURS, Row


def table(rows: list[Row], machine: Machine) -> list[list[str]]:
    names = list(dict.fromkeys(name for row in rows for name in row.seconds))
    lines = [["work (ms)", *names, "speed-up", "of the limit", "attention's"]]
    for row in rows:
        times = [_cell(row, name) if name in row.seconds else "" for name in names]
        least = row.least or max(row.flops / machine.flops, row.bytes_read / machine.bandwidth)
        also = f" ({row.speedup_over_compiled:.2f})" if row.speedup_over_compiled else ""
        share = f"{least / row.seconds[OURS]:.0%}" if least else ""
        lines.append([row.name, *times, f"**{row.speedup:.2f}**{also}", share])
        lines[-1].append("" if row.attentions_share is None else f"{row.attentions_share:.0%}")
    columns = [column for column in zip(*lines) if any(column[1:])]
    return [list(line) for line in zip(*columns)]


def _cell(row: Row, name: str) -> str:
    seconds = row.seconds[name]
    time = f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"
    is_variant = name != OURS and name.startswith(OURS)
    return f"{time} ({row.seconds[OURS] / seconds:.2f})" if is_variant else time


def markdown(lines: list[list[str]]) -> str:
    ruled = [lines[0], ["---"] + ["---:"] * (len(lines[0]) - 1), *lines[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in ruled)


def replace_section(page: Path, key: str, text: str) -> None:
    old = page.read_text(encoding="utf-8") if page.exists() else "# Benchmarks\n"
    block = f"<!-- {key} -->\n{text}\n<!-- end -->"
    new, found = re.subn(f"<!-- {key} -->.*?<!-- end -->", lambda _: block, old, flags=re.S)
    page.write_text(new if found else f"{old}\n{block}\n", encoding="utf-8")


def plot(rows: list[Row], machine: Machine, path: Path) -> None:
    """Each contender's share of the machine's peak."""
    from matplotlib.figure import Figure

    names = [n for n in dict.fromkeys(n for row in rows for n in row.seconds) if "+" not in n]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.84 / len(names)
    for place, name in enumerate(names):
        shares = [
            (r.least or r.flops / machine.flops) / r.seconds[name] if name in r.seconds else 0
            for r in rows
        ]
        left = [n + (place + 0.5) * width - 0.42 for n in range(len(rows))]
        colour = (
            "#d1495b" if name == OURS else ("#00798c", "#edae49", "#30638e", "#8d96a3")[place % 4]
        )
        axes.bar(left, [100 * share for share in shares], width, label=name, color=colour)
    labels = [row.name.replace(" x ", "x").split(", ")[:2] for row in rows]
    axes.set_xticks(range(len(rows)), ["\n".join(label) for label in labels], fontsize=7)
    axes.set_ylabel("% of the peak, unmasked work only")
    axes.set_title(machine.name, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=110)


def plot_times(rows: list[Row], machine: Machine, path: Path) -> None:
    """Time against length, for rows whose names start with their length."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name in rows[0].seconds:
        own = [row for row in rows if name in row.seconds]
        lengths = [int(row.name.split()[0].replace(",", "")) for row in own]
        axes.loglog(lengths, [row.seconds[name] * 1e3 for row in own], "o-", label=name)
    axes.set(xlabel="tokens", ylabel="ms")
    axes.set_title(machine.name, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
