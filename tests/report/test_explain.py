import inspect
import runpy
import sys
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import attnfuse
from attnfuse import cli
from tests.compare import assert_same


class Attention(nn.Module):
    def forward(self, q, k, v):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
        weights = (q @ k.mT * 0.25).masked_fill(future, -torch.inf).softmax(-1)
        return weights @ v


class Model(nn.Module):
    def __init__(self, name="attention"):
        super().__init__()
        self.layers = nn.ModuleDict({name: Attention()})

    def forward(self, q, k, v):
        (layer,) = self.layers.values()
        return layer(q, k, v).mean(2).softmax(-1)


def qkv():
    return [torch.randn(1, heads, 256, 16) for heads in (4, 2, 2)]


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, line in enumerate(lines) if words in line)


def test_a_site_is_described():
    model, args = Model(), qkv()
    report = attnfuse.explain(model)(*args)
    assert_same(report.output, model(*args))
    (site,), (other,) = report.sites, report.left_alone
    assert (site.location.file, site.location.module) == (__file__, "layers.attention")
    assert site.location.line == line_of(Attention.forward, "softmax")
    assert "* 0.25" in site.formula and "2 query heads" in site.heads
    assert site.kernel == "cpu" and site.cache == "none"
    assert site.saved_bytes >= 4 * (4 * 256 * 256 * 4)
    assert site.tiles.tolist() == [[2, 0, 0, 0], [1, 2, 0, 0], [1, 1, 2, 0], [1, 1, 1, 2]]
    assert not other.is_attention and other.location.line == line_of(Model.forward, "softmax")
    assert str(report).startswith("attnfuse: 1 of 1 attention sites fused")


def test_the_reference_is_not_reported_as_fused(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")
    assert attnfuse.explain(Model())(*qkv()).headline.startswith("0 of 1 attention sites fused")


def test_a_graph_break_that_splits_a_site_is_named():
    def split(q, k, v):
        scores = q @ q.mT
        print(end="")
        return scores.softmax(-1) @ q

    (site,) = attnfuse.explain(split)(*qkv()).left_alone
    assert f"a graph break at {__file__}:{line_of(split, 'print')}" in site.reason
    assert site.is_attention and "graph break" in site.advice


def test_attention_that_never_reached_the_backend_is_reported():
    hidden = torch.compiler.disable(Attention())
    report = attnfuse.explain(lambda q, k, v: hidden(q + 1, k, v) + 1)(*qkv())
    (site,) = report.left_alone
    assert "never reached the backend" in site.reason
    assert site.location.line == line_of(Attention.forward, "softmax")


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_dump_stands_alone_and_keeps_names_as_text(tmp_path):
    name = "<script>alert(1)</script>"
    attnfuse.explain(Model(name), dump_to=tmp_path)(*qkv())
    page = Tags((tmp_path / "index.html").read_text())
    assert "script" not in page.tags and name in page.text
    assert "svg" in page.tags and all(link.startswith(("#", "data:")) for link in page.links)
    before, after = ((tmp_path / f"graph_0_{when}.py").read_text() for when in ("before", "after"))
    compile(before, "before", "exec"), compile(after, "after", "exec")
    assert "attnfuse.attention" in after and "masked_fill" in before and "masked_fill" not in after
    assert list(tmp_path.glob("kernel_*.cpp"))


def test_the_variable_asks_for_a_dump(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_DUMP", str(tmp_path / "new"))
    torch.compile(Model(), backend="attnfuse_eager")(*qkv())
    assert "1 of 1" in (tmp_path / "new" / "report.txt").read_text()


def test_a_dump_into_a_file_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot write the dump"):
        attnfuse.explain(Model(), dump_to=tmp_path / "file")(*qkv())


def test_the_depyf_example(tmp_path, monkeypatch):
    pytest.importorskip("depyf")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path)])
    runpy.run_module("examples.debug_with_depyf", run_name="__main__")
    assert "1 of 1" in (tmp_path / "attnfuse" / "report.txt").read_text()
    assert any("attnfuse.attention" in p.read_text() for p in tmp_path.glob("depyf/*.py"))


def test_the_command_explains_a_folder(tmp_path, capsys):
    from tests.hf.models import causal_lm

    causal_lm("llama").save_pretrained(tmp_path)
    assert cli.main(["explain", str(tmp_path), "--length", "20", "--strict"]) == 0
    assert "2 of 2 attention sites fused" in capsys.readouterr().out
    assert cli.main(["explain", str(tmp_path / "missing")]) == 2
    assert "missing" in capsys.readouterr().err


def test_the_formula_has_the_users_names_and_no_addresses():
    def attention(queries, keys, values, bias):
        keys, values = (x.repeat_interleave(2, 1) for x in (keys, values))
        weights = (queries @ keys.mT * 0.5 + bias).softmax(-1)
        return weights @ values, weights.sum(-2)

    args = [torch.randn(2, heads, 40, size) for heads, size in ((4, 8), (2, 8), (2, 8), (1, 40))]
    (site,) = attnfuse.explain(attention)(*args).sites
    assert site.formula.splitlines() == [
        "sum_key softmax_key(dot(queries[batch, head, query], keys[batch, head // 2, key]) * 0.5"
        " + bias[batch, query, key]) * values[batch, head // 2, key]",
        "sum_query weight",
    ]


def test_a_block_table_is_shown_as_the_user_wrote_it():
    def step(q, pool, pages, length):
        keys = pool[pages].flatten(0, 1)
        unfilled = torch.arange(len(keys)) >= length
        return (q @ keys.mT).masked_fill(unfilled, -torch.inf).softmax(-1) @ keys

    args = torch.randn(4, 8), torch.randn(9, 16, 8), torch.tensor([5, -2]), torch.tensor([20])
    (site,) = attnfuse.explain(step)(*args).sites
    assert site.formula.endswith("pool[key, pages[key]]")
    assert site.mask == "only keys with 0 <= key < length are read"
    assert site.cache == "paged, with its indices in pages"


def test_a_column_that_is_cut_out_is_not_said_to_leave_the_graph():
    def attention(q, k, v):
        scores = q @ k.mT
        return torch.cat([scores[..., :1] * 2, scores[..., 1:]], -1).softmax(-1) @ v

    (site,) = attnfuse.explain(attention)(*torch.randn(3, 2, 2, 64, 8)).left_alone
    assert "one column" in site.reason


def test_the_command_gives_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out.split() == ["attnfuse", attnfuse.__version__]


def test_timing_runs_on_copies_and_shows_on_the_page(tmp_path):
    def step(q, cache):
        cache[:, :, :1] += 1
        return (q @ cache.mT).softmax(-1) @ cache

    q, cache = torch.randn(1, 2, 64, 8), torch.zeros(1, 2, 64, 8)
    (site,) = attnfuse.explain(step, timed=True, dump_to=tmp_path)(q, cache).sites
    assert site.seconds > 0 and site.seconds_before > 0 and cache.max() == 1
    assert site.facts["time"] in Tags((tmp_path / "index.html").read_text()).text
    assert attnfuse.explain(step)(q, cache).sites[0].seconds is None
