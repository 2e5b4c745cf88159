"""Plots, DAWNBench entries and TensorBoard events."""

import datetime
import html
import json
import os
import shutil
import subprocess
import sys
import tempfile
from xml.etree import ElementTree

import pytest
import vl_convert
from hypothesis import given
from hypothesis import strategies as st
from made_curves import make_curves
from made_runs import ODD_TERM, TABLE, event_points, made_records, make_run, with_added_metrics
from made_sweeps import make_failed
from PIL import Image
from support import ROOT, files_of

from fastimagenet.runs.metrics import MULTI_LABEL
from fastimagenet.utils.files import slug

AUTHOR = ("--author", "Ada Lovelace", "--email", "ada@example.org")


def texts_of(svg):
    return [" ".join(each.itertext()) for each in ElementTree.parse(svg).findall(".//{*}text")]


@pytest.fixture(autouse=True)
def vega_has_no_complaint(monkeypatch):
    """After an error in a transform Vega goes on, and only says so on the process's own stderr."""
    convert = vl_convert.vegalite_to_svg

    def checked(*arguments, **options):
        with tempfile.TemporaryFile() as said, open(os.dup(2)) as stderr:
            os.dup2(said.fileno(), 2)
            try:
                svg = convert(*arguments, **options)
            finally:
                os.dup2(stderr.fileno(), 2)
            said.seek(0)
            assert said.read() == b"" and "NaN" not in svg
        return svg

    monkeypatch.setattr(vl_convert, "vegalite_to_svg", checked)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    out = tmp_path_factory.mktemp("sweep")
    make_curves(out, "low", 60, {"lr": 0.01}, seeds=2)
    make_curves(out, "good", 70, {"lr": 0.1}, seeds=2)
    make_curves(out, "going", 50, {"lr": 1.0}, stop=517)
    return make_curves(out, "wild", 20, {"lr": 10.0}, stop=900, diverges=True)


def test_a_sweeps_plot_has_its_table_and_marks_what_did_not_finish(cli, sweep, tmp_path):
    (tmp_path / "other.tsv").write_text(TABLE)
    cli("report", sweep, tmp_path / "other.tsv", "--plot", tmp_path / "plot.svg").ok()
    texts = texts_of(tmp_path / "plot.svg")
    legend = ["#1 lr=0.1, 2 seeds: 70.50 ± 0.71% top-1", "#3 lr=1, seed 0 (unfinished)", "#4 lr=10, seed 0 (diverged)"]
    assert {*legend, "#5 other: 76.00% top-1", "Final top-1 against lr"} <= set(texts)
    assert not any("target" in text for text in texts)
    groups = ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}g")
    numbers = [sorted(each.itertext()) for each in groups if "role-mark numbers_" in each.get("class", "")]
    assert ["".join(each) for each in numbers] == ["1234", "125", "12345", "12345"]  # by lr, time, hours and epochs


def test_a_table_with_only_top5_is_in_a_sweeps_plot(cli, sweep, tmp_path):
    (tmp_path / "other.tsv").write_text("epoch\thours\ttop5Accuracy\n0\t1.0\t90.0\n")
    cli("report", sweep, tmp_path / "other.tsv", "--plot", tmp_path / "plot.svg").ok()
    assert "Top-5 accuracy against hours" in texts_of(tmp_path / "plot.svg")


def test_a_plot_numbers_one_run_and_tables_as_the_papers_tables_do(cli, tmp_path):
    (tmp_path / "other.tsv").write_text(TABLE)
    outputs = "--plot", tmp_path / "plot.svg", "--chart", "top1-epochs", "--csv", tmp_path / "table.csv"
    cli("report", tmp_path / "other.tsv", make_run(tmp_path / "ours"), *outputs).ok()
    assert [line.split(",")[:2] for line in (tmp_path / "table.csv").read_text().splitlines()[1:]] == [
        ["1", "ours"],
        ["2", "other"],
    ]
    assert {"#1 ours: 76.50% top-1", "#2 other: 76.00% top-1"} <= set(texts_of(tmp_path / "plot.svg"))


def test_one_chart_as_a_papers_figure(cli, sweep, tmp_path):
    if not shutil.which("pdftotext"):
        pytest.skip("needs poppler")
    cli("report", sweep, "--plot", tmp_path / "loss.pdf", "--chart", "loss").ok()

    def poppler(*command, after=()):
        return subprocess.check_output([*command, tmp_path / "loss.pdf", *after], text=True)

    page = ElementTree.fromstring(poppler("pdftotext", "-bbox", after="-")).find(".//{*}page")
    words = {word.text: float(word.get("yMax")) - float(word.get("yMin")) for word in page}
    assert {"Training", "(diverged)"} <= set(words) and "Validation" not in words
    assert not any("e+" in word for word in words)  # the axis is that of the sound runs
    assert 3 < float(page.get("width")) / 72 < 3.6 and min(words["Training"], words["(diverged)"]) > 7.5
    assert poppler("pdfimages", "-list").splitlines()[2:] == []
    fonts = poppler("pdffonts").splitlines()[2:]
    assert fonts and all("Type 3" not in font and "yes yes yes" in font for font in fonts)


def test_a_chart_that_is_not_there_is_refused(cli, sweep, tmp_path, monkeypatch):
    cli("report", sweep, "--chart", "loss").refused("--plot")
    cli("report", sweep, "--plot", tmp_path / "x.pdf", "--chart", "los").refused("'los'", "sweep, ", "top1-epochs")
    monkeypatch.setitem(sys.modules, "vl_convert", None)
    cli("report", sweep, "--plot", tmp_path / "x.pdf").refused("pip install vl-convert-python")
    assert not files_of(tmp_path)


def test_a_letter_that_no_font_has_is_named(cli, tmp_path):
    (tmp_path / "é\U000187f7.tsv").write_text(TABLE)  # a Tangut letter
    warned = cli("report", *tmp_path.iterdir(), "--plot", tmp_path / "plot.png", "--chart", "top1-hours").ok().err
    assert "font has \U000187f7, so" in warned


def test_names_in_a_plot_stay_text(cli, tmp_path):
    name = r"_$\oops$ <b>&'+datum.x+\" 猫"
    cli("report", make_run(tmp_path / name, flip_averaged=True), "--plot", tmp_path / "new/plot.SVG").ok()
    texts = texts_of(tmp_path / "new/plot.SVG")
    assert f"{name} (flip-averaged): 76.50% top-1" in texts
    assert {"target 93%", "128-192 px", "Learning rate", "Training loss", "Where the time went"} <= set(texts)


def test_a_png_of_a_run_with_nothing_yet(cli, tmp_path):
    cli("report", make_run(tmp_path / "run", []), "--plot", tmp_path / "plot.png").ok()
    with Image.open(tmp_path / "plot.png") as image:
        assert image.format == "PNG" and image.convert("L").getextrema()[0] < 100


def test_a_bad_request_writes_nothing(cli, tmp_path, monkeypatch):
    folder = make_run(tmp_path / "run")
    before, page = files_of(tmp_path), ("--html", tmp_path / "page.html")
    cli("report", "--html", folder / "log.tsv", folder).refused(".html")
    cli("report", folder, *page, "--plot", tmp_path / "plot.jpg").refused(".png", ".svg", ".pdf")
    cli("report", folder, *page, "--tensorboard", folder / "log.tsv").refused("is a file")
    cli("report", folder, *page, *AUTHOR).refused("--dawnbench")
    entry = (*page, "--dawnbench", tmp_path / "entry")
    cli("report", folder, *entry).refused("--author, --email")
    cli("report", folder, folder, *entry, *AUTHOR).refused("one run")
    for option, value in (("--email", "ada"), ("--date", "7/9/2018"), ("--misc", "note"), ("--model", "../")):
        cli("report", folder, *entry, *AUTHOR, option, value).refused(option)
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    cli("report", folder, *page, "--tensorboard", tmp_path / "events").refused("fastimagenet[tensorboard]")
    assert files_of(tmp_path) == before


def test_a_dawnbench_entry(cli, tmp_path):
    folder = make_run(tmp_path / "run", flip_averaged=True)
    command = ("report", folder, "--dawnbench", tmp_path / "entry", *AUTHOR, "--code-url", "https://example.org/code")
    cli(*command, "--cost-per-hour", 24, "--misc", "note=a=b").ok()
    description, table = sorted((tmp_path / "entry").iterdir())
    assert table.name == "ada-lovelace_resnet50_2-x-nvidia-h100_pytorch.tsv" and description.stem == table.stem
    entry = json.loads(description.read_text())
    misc, day = entry.pop("misc"), entry.pop("timestamp")
    assert entry == {
        "version": "v1.0",
        "author": "Ada Lovelace",
        "authorEmail": "ada@example.org",
        "framework": "PyTorch",
        "codeURL": "https://example.org/code",
        "model": "resnet50",
        "hardware": "2 x NVIDIA H100",
        "costPerHour": 24,
    }
    assert datetime.datetime.strptime(day, "%Y-%m-%d").year >= 2025
    assert (misc["flipAveraged"], misc["note"]) == (True, "a=b") and "private" not in description.read_text()
    assert table.read_text().splitlines()[0] == "epoch\thours\ttop1Accuracy\ttop5Accuracy"
    ours, read_back = (
        cli("report", folder, "--cost-per-hour", 24, "--json").json(),
        cli("report", table, "--json").json(),
    )
    for key in ("epochs", "best_top1", "hours_to_target", "cost_to_target", "flip_averaged"):
        assert read_back[0][key] == ours[0][key]

    cli(*command).refused(description, "--force")
    assert "costPerHour" in description.read_text()
    cli(*command, "--force").ok()
    assert "costPerHour" not in description.read_text()


def test_an_entry_from_a_table(cli, tmp_path):
    table = tmp_path / "theirs.tsv"
    table.write_text("epoch hours top1 top5\n1 0.5 76 92.9996\n")
    command = ("report", table, "--dawnbench", tmp_path, *AUTHOR, "--date", "2018-09-07")
    cli(*command).refused("--framework, --model, --hardware")
    command += ("--framework", "TF", "--model", "../Res_Net", "--hardware", "1 K80")
    assert "would not rank" in cli(*command).ok().err
    assert (tmp_path / "ada-lovelace_res-net_1-k80_tf.tsv").read_text().endswith("\t92.9996\n")
    assert json.loads((tmp_path / "ada-lovelace_res-net_1-k80_tf.json").read_text())["timestamp"] == "2018-09-07"
    table.write_text("epoch hours top1\n1 0.5 76\n")
    cli(*command).refused("top-1 and top-5")


def test_a_multi_label_run_makes_no_entry(cli, tmp_path):
    make_curves(tmp_path / "runs", "tags", 60, measures=MULTI_LABEL)
    cli("report", tmp_path / "runs", "--dawnbench", tmp_path / "entry", *AUTHOR).refused("multi-label")


def test_a_run_that_failed_at_its_start_says_so(cli, tmp_path):
    assert cli("report", make_failed(tmp_path, "a")).ok().out == "a_seed-0 has not begun to train.\n"


@given(st.text())
def test_any_words_make_a_short_plain_file_name(text):
    name = slug(text * 20, keep="_.")
    assert "/" not in name and name.isprintable() and not name.startswith(".") and len(name.encode()) < 60


def test_events_count_images(cli, tmp_path):
    (tmp_path / "theirs.tsv").write_text(TABLE)
    runs = make_run(tmp_path / "new", flip_averaged=True), ROOT / "tests/format-1/run", tmp_path / "theirs.tsv"
    for _ in range(2):
        assert "assume ImageNet" in cli("report", *runs, "--tensorboard", tmp_path / "events").ok().err
    new, old, theirs = (event_points(tmp_path / "events" / name) for name in ("new", "run", "theirs"))
    assert new["val/top5_flip_averaged"] == [(4000, 70), (8000, 93.5), (10_000, 93.25)] and "val/top5" not in new
    assert [step for step, _ in new["train/loss"]] == list(range(1000, 10_001, 1000))
    assert old["val/top5"] == [(24, 50), (48, 60), (72, 80)]
    assert theirs["val/top1"][1] == (2 * 1_281_167, 76.5)


def test_a_users_terms_are_charted_and_stay_text(cli, tmp_path):
    folder = make_run(tmp_path / "run", with_added_metrics(made_records()))
    outputs = ("--plot", tmp_path / "plot.svg", "--html", tmp_path / "page.html", "--tensorboard", tmp_path / "events")
    cli("report", folder, *outputs).ok()
    texts = set(texts_of(tmp_path / "plot.svg"))
    assert {f"Training: {ODD_TERM}", "Each epoch: ece", "Validation loss", "Gradient norm", "\N{MINUS SIGN}4"} <= texts
    page = (tmp_path / "page.html").read_text()
    assert "<b>" not in page and f"Training: {html.escape(ODD_TERM)}" in page
    assert event_points(tmp_path / "events/run")["val/loss"] == [(4000, 4), (8000, 2), (10_000, 1)]


def test_results_go_through_a_link_and_not_over_it(cli, tmp_path):
    for name in ("page.html", "plot.svg"):
        (tmp_path / name).symlink_to(tmp_path / "public" / name)
    cli(
        "report", make_run(tmp_path / "run", []), "--html", tmp_path / "page.html", "--plot", tmp_path / "plot.svg"
    ).ok()
    for name, mark in (("page.html", "<html"), ("plot.svg", "<svg")):
        assert (tmp_path / name).is_symlink() and mark in (tmp_path / "public" / name).read_text()
