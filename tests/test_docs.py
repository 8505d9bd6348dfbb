"""The manual's samples and the examples run, and its links and limits are true."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from attnfuse import options
from attnfuse.ir import text
from attnfuse.ir.limits import LIMITS

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(), flags=re.S | re.M)


@pytest.mark.parametrize(
    "name",
    [  # the README's last sample runs a pretrained model
        pytest.param(name, marks=[pytest.mark.slow] if name == "README.md" else [])
        for name in PAGES
        if blocks(name, "python")
    ],
)
def test_a_pages_samples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "samples.py").write_text("\n".join(blocks(name, "python")))
    runpy.run_path("samples.py")


@pytest.mark.parametrize("name", PAGES)
def test_a_pages_links_lead_somewhere(name):
    page = PAGES[name].read_text()
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page)
    missing = [link for link in links if not (PAGES[name].parent / link).exists()]
    missing += [
        path for path in re.findall(r"`(examples/\S+?)`", page) if not (ROOT / path).exists()
    ]
    assert not missing


@pytest.mark.parametrize("name", PAGES)
def test_a_link_to_a_heading_finds_it(name):
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), flags=re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", PAGES[name].read_text())
    folder = PAGES[name].parent
    assert not [link for link in links if link[1] not in anchors(folder / (link[0] or name))]


def test_one_page_has_every_option_and_variable():
    source = "".join(path.read_text() for path in ROOT.glob("attnfuse/**/*.py"))
    names = {*re.findall(r"ATTNFUSE_[A-Z_]+", source), *(f'"{name}"' for name in options.OWN)}
    assert not [name for name in names if f"`{name}`" not in PAGES["options.md"].read_text()]


@pytest.mark.parametrize("name", PAGES)
def test_the_files_that_a_page_names_exist(name):
    paths = re.findall(r"`((?:\w+/)+\w+\.(?:py|h|json))`", PAGES[name].read_text())
    known = [
        p.as_posix()
        for top in ("attnfuse", "tests", "examples", "benchmarks")
        for p in (ROOT / top).rglob("*")
    ]
    assert not [path for path in paths if not any(file.endswith(f"/{path}") for file in known)]


def test_the_program_shown_parses():
    assert len(text.loads(blocks("how-it-works.md", "text")[0]).rows) == 2


def test_the_limits_shown_are_the_real_ones():
    table = PAGES["recognised.md"].read_text().partition("## Limits")[2]
    shown = [int(number.replace(",", "")) for number in re.findall(r"\| ([\d,]+) \|", table)]
    assert shown == list(LIMITS.values())


def run_example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize(
    "name, sites",
    [("paged_eager_attention", 2), ("slice_written_cache", 1), ("append_attention", 1)],
)
def test_a_form_explains_itself(name, sites, capsys):
    run_example(name)
    assert f"{sites} of {sites} attention sites fused" in capsys.readouterr().out


def test_keys_are_evicted_with_no_score_matrix(capsys):
    run_example("evict_keys", "--length", 1024)
    printed = capsys.readouterr().out
    difference, ours, eager = map(
        float, re.findall(r"(?:eager:|memory:|fused,) ([\d.e+-]+)", printed)
    )
    assert "4 of 4 attention sites fused" in printed and difference < 1e-4 and ours < eager / 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """SmolLM2's first two layers, which compile far sooner than all thirty."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, path = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("model")
    AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=2).save_pretrained(path)
    AutoTokenizer.from_pretrained(name).save_pretrained(path)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, tokens, printed",
    [
        ("demo", 8, "same tokens"),
        ("generate", 8, r"\S"),
        ("continuous_batching", 8, "req_2"),
    ],
)
def test_an_example_runs_a_model_from_a_folder(name, tokens, printed, folder, capsys):
    run_example(name, folder, "--tokens", tokens)
    assert re.search(printed, capsys.readouterr().out)


@pytest.mark.slow
def test_fine_tuning_a_real_model_follows_eager(tmp_path, capsys):
    run_example("finetune", "--length", 64, "--plot", tmp_path / "loss.png")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-3
    assert (tmp_path / "loss.png").stat().st_size > 0


def test_a_gated_linear_model_learns_from_its_formula(capsys):
    run_example("gated_linear_model", "--length", 300, "--steps", 60, "--backend", "attnfuse_eager")
    printed = capsys.readouterr().out
    assert "time is linear" in printed and float(printed.split()[-1]) < 0.5
