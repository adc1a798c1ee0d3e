"""The figures, the page and the command."""

import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from moe.commands.main import main
from moe.report.figures import overview_figure
from moe.report.runs import read_runs
from moe.report.settings import pool
from moe.runs.heat_map import load_figure
from tests.report.sweeps import write_failure, write_run
from tests.support import finish, start, train

AWKWARD = '_<script>"$\\frac{$"&[bold]'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


def test_a_real_run_is_reported_without_torch(tmp_path):
    last = train(tmp_path, "trainer.max_steps=2")[-1]
    output = finish(start("report", tmp_path, program=("-X", "importtime", "-m", "moe")))
    assert re.search(
        rf"{last['val/loss']:.4f} +{last['val/max_violation']:.2f} +{last['moe/max_violation']:.2f}", output
    )
    imported = set(re.findall(r"^import time:.*\| +(\S+)$", output, re.MULTILINE))
    assert "matplotlib" in imported and not {"torch", "lightning", "matplotlib.pyplot"} & imported
    sources = Page(tmp_path / "report.html").sources
    assert len(sources) == 6 and all(source.startswith("data:image/") for source in sources)


def test_names_and_values_stay_text(tmp_path, capsys):
    write_run(tmp_path / "<b>" / "0", f"_own.key={AWKWARD}")
    write_run(tmp_path / "<b>" / "1", "_own.key=\x1b[2J", counts=[[1, 2], [3]])
    write_failure(tmp_path / "<b>" / "<i>", "<script>")
    main(["report", str(tmp_path / "<b>"), "--figure", str(tmp_path / "figure.svg")])
    output, page = capsys.readouterr().out, Page(tmp_path / "<b>" / "report.html")
    assert AWKWARD in output and "\x1b" not in output and "expert_load.json is damaged" in output
    assert f"_own.key={AWKWARD}" in page.text and not {"script", "b", "i"} & page.tags
    assert "1: _own.key=_&lt;script" in (tmp_path / "figure.svg").read_text()


def test_the_effects_stay_text(tmp_path, capsys):
    for number, (value, k) in enumerate([(AWKWARD, 1), (AWKWARD, 2), ("<b>\x1b[2J", 1), ("<b>\x1b[2J", 2)]):
        write_run(tmp_path / str(number), f"<i>.key={value}", f"topk.k={k}", counts=None, config={"<u>.rider": value})
    main(["report", str(tmp_path), "--baseline", f"<i>.key={AWKWARD}", "--baseline", "topk.k=2"])
    output, page = capsys.readouterr().out, Page(tmp_path / "report.html")
    for text in (output, page.text):
        assert "The effect of <i>.key=<b>\\x1b[2J includes that of <u>.rider" in text and "\x1b" not in text
        assert f"The baseline is #2: <i>.key={AWKWARD} topk.k=2." in text
    assert not {"script", "b", "i", "u"} & page.tags


def test_a_dense_model_is_a_line_across_the_plot_of_balance(tmp_path):
    write_run(tmp_path / "0", "model.dense=false", loss=2, violation=0.2)
    write_run(tmp_path / "1", "model.dense=true", loss=3)
    trade_off = overview_figure(pool(read_runs(tmp_path))).axes[2]
    assert "validation text" in trade_off.get_xlabel() and trade_off.get_ylim()[1] > 3
    assert [(each.get_text(), each.get_position()[1]) for each in trade_off.texts] == [("1", 2), ("2: dense", 3)]


def test_a_report_of_dense_models_says_nothing_of_experts(tmp_path, capsys):
    for number, (lr, layers) in enumerate([(0.1, 2), (0.1, 4), (0.2, 2), (0.2, 4)]):
        write_run(tmp_path / str(number), "model.dense=true", f"optim.lr={lr}", f"model.layers={layers}", loss=lr)
    main(["report", str(tmp_path), "--figure", str(tmp_path / "figure.svg"), "--baseline", "4"])
    page = Page(tmp_path / "report.html")
    for text in (capsys.readouterr().out, page.text):
        assert "-0.1000 noise unknown" in text and not re.search("violation|what balance|expert load", text, re.I)
    assert len(page.sources) == 2 and "iolation" not in (tmp_path / "figure.svg").read_text()


def test_the_figure_shows_means_of_finished_runs(tmp_path):
    write_run(tmp_path / "0", "seed=0", loss=2, violation=0.2)
    write_run(tmp_path / "1", "seed=1", loss=3, violation=0.4)
    write_run(tmp_path / "2", "seed=2", loss=50, logged=2)
    loss, _, trade_off = overview_figure(pool(read_runs(tmp_path))).axes
    unfinished, mean = loss.lines
    assert list(unfinished.get_ydata()) == [51, 50.5] and unfinished.get_linestyle() == ":"
    assert mean.get_ydata() == pytest.approx([2.5 + 1 / step for step in (1, 2, 3, 4)])
    assert trade_off.texts[0].get_position() == pytest.approx((0.3, 2.5))


def test_forty_settings_of_different_length_fall_back_to_one_violation(tmp_path):
    for k in range(40):
        write_run(tmp_path / str(k), f"topk.k={k}", steps=1 + 8 * k, violation=0.5 if k else None)
    figure = overview_figure(pool(read_runs(tmp_path)))
    figure.savefig(io.BytesIO(), dpi=30)
    loss, _, trade_off = figure.axes
    assert len(loss.lines) == len(figure.legends[0].texts) == 40
    assert "last batch" in trade_off.get_xlabel() and {text.get_position()[0] for text in trade_off.texts} == {3.0}


def test_the_heat_map_has_one_scale():
    axes = load_figure([3, 7], [[6, 2, 0, 0], [0, 0, 0, 0]]).axes[0]
    assert axes.images[0].get_array().tolist() == [[pytest.approx(np.log2(3)), 0, None, None], [None] * 4]
    assert axes.images[0].get_clim() == (-3, 3) and [each.get_text() for each in axes.get_yticklabels()] == ["3", "7"]


def test_a_lone_dead_expert_shows_in_a_large_model():
    counts = np.ones((92, 256), int)
    counts[40, 100] = 0
    canvas = FigureCanvasAgg(load_figure(range(92), counts))
    canvas.draw()
    x, y = canvas.figure.axes[0].transData.transform((100, 40)).astype(int)
    around = np.asarray(canvas.buffer_rgba())[::-1][y - 9 : y + 9, x - 9 : x + 9, :3]
    assert (around == 0).all(-1).sum() >= 4


def test_a_sweep_in_which_every_job_died(tmp_path, capsys):
    write_failure(tmp_path / "0", "No such file.")
    main(["report", str(tmp_path)])
    assert re.search("failed +No such file", capsys.readouterr().out)
    assert "No such file." in Page(tmp_path / "report.html").text
    for option in (["--csv", str(tmp_path / "table.csv")], ["--baseline", "1"]):
        with pytest.raises(SystemExit, match=f"{option[0]} .*no run .*began to train"):
            main(["report", str(tmp_path), *option])


def test_the_table_is_printed_when_the_page_cannot_be_written(tmp_path, capsys):
    (write_run(tmp_path / "0", logged=0, counts=None) / "report.html").mkdir()
    with pytest.raises(SystemExit, match=r"Cannot write .*report\.html.*--out"):
        main(["report", str(tmp_path / "0")])
    assert "0 (1 unfinished)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["absent"], "absent does not exist"), (["."], "holds no runs"), ([".", "--figure", "a.doc"], "a.doc.*png")],
)
def test_mistakes_are_named(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(["report", *arguments])
