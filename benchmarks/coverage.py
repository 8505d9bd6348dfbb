"""How much of each architecture's attention is fused. Every output is checked against eager."""

import argparse
import importlib.metadata
import sys
from pathlib import Path

import torch

import attnfuse
from attnfuse.hf.loading import example_inputs
from benchmarks import architectures, page


@torch.no_grad()
def examine(name: str) -> tuple[int, int, str]:
    """The sites fused, the sites in all, and why any are left."""
    model = architectures.build(name)
    inputs = example_inputs(model, batch=2, length=32)
    expected, report = model(**inputs), attnfuse.explain(model)(**inputs)
    torch.testing.assert_close(report.output[0], expected[0], rtol=1e-3, atol=1e-3)
    if report.errors:
        raise RuntimeError(report.errors[0])
    left = [site for site in report.left_alone if site.is_attention]
    fused = sum(site.kernel != "reference" for site in report.sites)
    reasons = dict.fromkeys(site.reason.partition(": a graph break at")[0] for site in left)
    return fused, len(report.sites) + len(left), "; ".join(reasons)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; by default, all that are listed")
    parser.add_argument("--page", type=Path, help="a Markdown file whose table to replace")
    options = parser.parse_args()
    families = {"given": " ".join(options.names)} if options.names else architectures.FAMILIES
    lines, totals, failed = ["| family | architecture | fused | why not |", "|---" * 4 + "|"], [], 0
    for family, names in families.items():
        whole = []
        for name in names.split():
            try:
                fused, sites, reasons = examine(name)
            except Exception as error:
                failed += 1
                print(f"{name}: {type(error).__name__}: {str(error)[:300]}", flush=True)
                continue
            print(f"{name}: {fused} of {sites} {reasons}", flush=True)
            totals.append((fused, sites))
            if fused == sites > 0:
                whole.append(name)
            else:
                lines.append(f"| {family} | {name} | {fused} of {sites} | {reasons} |")
        lines.append(f"| {family} | {', '.join(whole)} | all | |")
    fused, sites = (sum(counts[n] for counts in totals) for n in (0, 1))
    headline = (
        f"{fused} of {sites} attention sites are fused, in {len(totals)} architectures of "
        f"transformers {importlib.metadata.version('transformers')}."
    )
    print(headline)
    if options.page and not failed:
        page.replace_section(options.page, "coverage", "\n".join([headline, "", *lines]))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
