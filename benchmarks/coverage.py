"""For each architecture: how much of its attention is fused, and whether it agrees with eager."""

import argparse
import copy
import itertools
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

import attnfuse
import attnfuse.hf
from benchmarks import architectures, page

# The attention that a model is loaded with, and whether it is then enabled.
WAYS = {"name": ("attnfuse", False), "enable": ("eager", True), "both": ("attnfuse", True)}
PARTS = ("sites", *WAYS)
PREFERENCES = ("attnfuse", "pytorch")
FLOAT32_LIMIT = 1e-4  # of the result's norm
BFLOAT16_LIMIT = 2.0  # times eager's own error
RELEASE = f"transformers {transformers.__version__}"

Families = dict[str, list[str]]


class NotLoadable(Exception):
    """The model's own constructor takes only the attention names that it knows."""


@torch.no_grad()
def examine(name: str) -> tuple[int, int, str]:
    """The sites fused, the sites in all, and why any are left."""
    model = architectures.build(name)
    inputs = architectures.inputs(model, is_padded=False)
    assert inputs is not None
    expected, report = model(**inputs), attnfuse.explain(model)(**inputs)
    torch.testing.assert_close(report.output[0], expected[0], rtol=1e-3, atol=1e-3)
    if report.errors:
        raise RuntimeError(report.errors[0])
    left = [site for site in report.left_alone if site.is_attention]
    fused = sum(site.kernel != "reference" for site in report.sites)
    reasons = dict.fromkeys(site.reason.partition(": a graph break at")[0] for site in left)
    return fused, len(report.sites) + len(left), "; ".join(reasons)


def count_sites(families: Families) -> tuple[list[str], int]:
    """The page's lines, and how many architectures failed."""
    lines, totals, failed = ["| family | architecture | fused | why not |", "|---" * 4 + "|"], [], 0
    for family, names in families.items():
        whole = []
        for name in names:
            try:
                fused, sites, reasons = examine(name)
            except Exception as error:
                failed += 1
                print(f"{name}: {_brief(error)}", flush=True)
                continue
            print(f"{name}: {fused} of {sites} {reasons}", flush=True)
            totals.append((fused, sites))
            if fused == sites > 0:
                whole.append(name)
            else:
                lines.append(f"| {family} | {name} | {fused} of {sites} | {reasons} |")
        lines.append(f"| {family} | {', '.join(whole)} | all | |")
    fused, sites = (sum(counts[n] for counts in totals) for n in (0, 1))
    headline = f"{fused} of {sites} attention sites are fused, in {len(totals)} architectures"
    return [f"{headline} of {RELEASE}.", "", *lines], failed


def compare(name: str, way: str, backend: str) -> Iterator[tuple[str, float]]:
    """Each setting, and its error as a share of the limit."""
    for dtype in architectures.dtypes(name):
        eager = architectures.build(name, dtype=dtype)
        precise = copy.deepcopy(eager).float()
        ours = {prefer: _load(name, way, dtype, backend, prefer) for prefer in PREFERENCES}
        for is_padded in (False, True):
            if (inputs := architectures.inputs(eager, is_padded)) is None:
                continue
            exact, limit = _result(precise, inputs), FLOAT32_LIMIT
            if dtype == torch.bfloat16:
                limit = BFLOAT16_LIMIT * _error(_result(eager, inputs), exact)
            for prefer, model in ours.items():
                with mock.patch.dict(os.environ, ATTNFUSE_PREFER=prefer):
                    error = _error(_result(model, inputs), exact)
                yield f"{dtype}, {'padded' if is_padded else 'unpadded'}, {prefer}", error / limit
        torch.compiler.reset()


def _load(name: str, way: str, dtype: torch.dtype, backend: str, prefer: str) -> Any:
    attention, is_enabled = WAYS[way]
    try:
        model = architectures.build(name, attention, dtype)
    except KeyError as error:
        if error.args != (attention,):
            raise
        raise NotLoadable from error
    if is_enabled:
        attnfuse.hf.enable(model, backend=backend, options={"prefer": prefer})
    return model


@torch.no_grad()
def _result(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """The last hidden states, less those of padding, which may see no key at all."""
    inputs = {n: x.to(model.dtype) if x.is_floating_point() else x for n, x in inputs.items()}
    torch.manual_seed(0)
    states, mask = model(**inputs)[0].double(), inputs.get("attention_mask")
    if mask is None or model.config.is_encoder_decoder or mask.shape != states.shape[:2]:
        return states
    return states[mask.bool()]


def _error(found: Tensor, exact: Tensor) -> float:
    return float((found - exact).norm() / exact.norm())


def compare_all(names: list[str], way: str, backend: str) -> tuple[list[str], int]:
    """The page's lines, and how many architectures failed."""
    agreeing, not_loadable, comparisons = [], [], 0
    for name in names:
        try:
            shares = dict(compare(name, way, backend))
        except NotLoadable:
            not_loadable.append(name)
            outcome = "cannot be loaded by name"
        except Exception as error:
            outcome = f"FAILS: {_brief(error)}"
        else:
            wrong = [f"{setting}: {x:.2f}" for setting, x in shares.items() if not x <= 1]
            outcome = f"at most {max(shares.values()):.2f} of the limit"
            if wrong:
                outcome = f"FAILS, as a share of the limit: {'; '.join(wrong)}"
            else:
                agreeing.append(name)
                comparisons += len(shares)
        print(f"{name}, {way}: {outcome}", flush=True)
    how = f', with `backend="{backend}"`' if WAYS[way][1] else ""
    lines = [
        f"{len(agreeing)} architectures of {RELEASE} agree with eager, in {comparisons} "
        f"comparisons{how}."
    ]
    if len(names) < sum(len(listed.split()) for listed in architectures.FAMILIES.values()):
        lines.append(f"Only these were run: {', '.join(names)}.")
    if not_loadable:
        lines.append(f"These cannot be loaded by name: {', '.join(not_loadable)}.")
    return lines, len(names) - len(agreeing) - len(not_loadable)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:300]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; by default, all that are listed")
    parser.add_argument("--part", action="append", choices=PARTS, help="by default, all of them")
    parser.add_argument("--backend", default="attnfuse_eager", help="the backend of `enable`")
    parser.add_argument("--page", type=Path, help="a Markdown file whose figures to replace")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    logging.getLogger("attnfuse").setLevel(logging.ERROR)
    # Either would give the right answer, and so hide that no kernel was compared.
    warnings.filterwarnings("error", "attnfuse: (running unfused|an internal error)")
    families = {family: names.split() for family, names in architectures.FAMILIES.items()}
    families = {"given": options.names} if options.names else families
    failures = 0
    for part in options.part or PARTS:
        if part == "sites":
            lines, failed = count_sites(families)
        else:
            names = list(itertools.chain(*families.values()))
            lines, failed = compare_all(names, part, options.backend)
        print(lines[0], flush=True)
        if options.page and not failed:
            page.replace_section(options.page, part, "\n".join(lines))
        failures += failed
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
