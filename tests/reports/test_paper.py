"""Tables for a paper. The LaTeX is compiled, and judged by the text of the PDF."""

import csv
import shutil
import subprocess
import unicodedata
from fractions import Fraction
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_runs import TABLE, make_run
from made_sweeps import make_failed, make_seeds
from support import ROOT, files_of

from fastimagenet.reports.paper import _with_prefix, latex_text
from fastimagenet.runs.metrics import MULTI_LABEL

RESNET = {"parameters": 25_557_032, "multiply_adds": 4_089_184_256, "image_size": 224}
IMAGES = 3925
# Right answers, by rate and seed. From log.tsv's three decimals, the first mean would round the other way.
COUNTS = {0.1: [2762, 2773, 2787], 0.03: [2500, 2580, 2541], 0.3: [2741, 2790, 2702]}
SPECIALS = r"""a_b & 50% #1 $x$ {y} \input{z} ~ ^ <b>|"q" --x !` [1]"""


def percent(counts):
    return [100 * count / IMAGES for count in counts]


@pytest.fixture
def sweep(tmp_path):
    for rate, counts in COUNTS.items():
        make_seeds(tmp_path / "sweep", f"lr-{rate}", percent(counts), {"lr": rate}, hours=10 * rate, network=RESNET)
    return tmp_path / "sweep"


@pytest.fixture
def as_csv(cli, tmp_path):
    def rows(*runs):
        cli("report", *runs, "--csv", tmp_path / "table.csv").ok()
        with (tmp_path / "table.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    return rows


@pytest.fixture
def as_pdf(cli, tmp_path):
    """Returns the PDF's lines, the pieces of text that are bold, and what the command said."""
    if not all(map(shutil.which, ("pdflatex", "pdftotext", "pdftohtml"))):
        pytest.skip("needs pdflatex and poppler on PATH")

    def tool(*words):
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
        assert done.returncode == 0 and "Missing character" not in done.stdout, done.stdout
        return done.stdout

    def compiled(*runs, preamble=r"\usepackage{booktabs}\pdfpagewidth=50cm"):
        said = cli("report", *runs, "--latex", tmp_path / "table.tex").ok().err
        (tmp_path / "paper.tex").write_text(
            rf"\documentclass{{article}}{preamble}\tracinglostchars=2\pagestyle{{empty}}"
            r"\begin{document}\begin{table}\centering\input{table}\end{table}\end{document}"
        )
        tool("pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex")
        text = unicodedata.normalize("NFKC", tool("pdftotext", "-layout", "paper.pdf", "-"))
        page = ElementTree.fromstring(tool("pdftohtml", "-xml", "-stdout", "paper.pdf"))
        fonts = {each.get("id") for each in page.iter("fontspec") if "CMBX" in each.get("family")}
        bold = [
            word for each in page.iter("text") if each.get("font") in fonts for word in "".join(each.itertext()).split()
        ]
        return [" ".join(line.split()) for line in text.splitlines() if line.strip()], bold, said

    return compiled


def test_the_pdf_has_the_figures_of_an_independent_calculation(as_pdf, sweep):
    lines, bold, _ = as_pdf(sweep)
    expected = ["# lr Seeds Top-1 Top-5 Params MACs Images Hours"]
    for number, rate in enumerate(sorted(COUNTS, key=lambda rate: -sum(COUNTS[rate])), 1):
        mean = float(Fraction(100 * sum(COUNTS[rate]), 3 * IMAGES))
        deviation = 100 * np.std(COUNTS[rate], ddof=1) / IMAGES
        scores = f"{mean:.2f} ± {deviation:.2f} {mean + 15:.2f} ± {deviation:.2f}"
        expected.append(f"{number} {rate} 3 {scores} 25.6M 4.09G 6.00K {10.1 * rate:#.3g}")
    assert lines == expected
    assert bold == [word for word in expected[1].split()[3:9] if word != "±"]
    assert f"{np.mean(np.round(percent(COUNTS[0.1]), 3)):.2f}" != bold[0]


def test_the_csv_has_every_digit_and_the_numbers_of_the_other_tables(cli, as_csv, sweep):
    rows = as_csv(sweep, "--target", "top1=70")
    numbers = {run["setting"]["keys"]["lr"]: run["setting"]["number"] for run in cli("report", sweep, "--json").json()}
    assert {float(row["lr"]): int(row["setting"]) for row in rows} == numbers == {0.1: 1, 0.3: 2, 0.03: 3}
    for row in rows:
        scores = percent(COUNTS[float(row["lr"])])
        assert float(row["final_top1_mean"]) == pytest.approx(np.mean(scores), abs=1e-11)
        assert float(row["final_top1_sd"]) == pytest.approx(np.std(scores, ddof=1), abs=1e-11)
        assert float(row["best_top1_mean"]) == pytest.approx(np.mean(scores) + 1, abs=1e-11)
        assert {key: int(row[key]) for key in (*RESNET, "images_seen")} == RESNET | {"images_seen": 6000}
    assert [(row["name"], row["seeds"], row["hours_to_target_mean"]) for row in rows] == [
        ("lr-0.1", "3", "0.5"),
        ("lr-0.3", "3", ""),
        ("lr-0.03", "3", ""),
    ]


def test_only_sound_settings_on_the_same_images_compete_for_bold(as_pdf, as_csv, tmp_path):
    out = make_seeds(tmp_path / "sweep", "a", [70.0])
    make_seeds(out, "b", [71.0], {"mixup": 0.2})
    make_seeds(out, "c", [80.0, None], {"mixup": 1.0})
    make_failed(out, "d", {"mixup": 2.0})
    make_seeds(out, "e", [82.0], {"holdout": 0.1})
    make_seeds(out, "f", [50.0], data="tags", measures=MULTI_LABEL)
    make_seeds(out, "g", [51.0], {"mixup": 0.2}, data="tags", measures=MULTI_LABEL)
    (tmp_path / "other.tsv").write_text(TABLE)
    lines, bold, _ = as_pdf(out, tmp_path / "other.tsv")
    assert bold == ["71.00", "86.00", "51.00", "66.00"]
    assert lines[0] == "# mixup holdout data Seeds Top-1 Top-5 mAP F1 Hours Notes"
    assert lines[3].endswith("1 of 2 80.00 95.00 – – 1.00 1 diverged")  # noqa: RUF001
    assert lines[4].startswith("4 2 0 abc 0 of 1") and lines[4].endswith("not started")
    assert lines[5].endswith("(held-out)") and lines[8].startswith("8 other 1 76.00 93.20")
    assert lines[9].startswith("Only rows within one block are compared")
    assert [row["ranked_with"] for row in as_csv(out, tmp_path / "other.tsv")] == [*"11115668"]


def test_a_wide_table_stays_on_the_page(as_pdf, sweep, tmp_path):
    make_seeds(sweep, "wild", [50.0, None], {"mixup": 1.0, "teacher": "a/long/path/to/weights.safetensors"})
    lines, _, _ = as_pdf(sweep, preamble=r"\usepackage{booktabs, graphicx}")
    assert lines[-1].endswith("1 diverged") and "Overfull" not in (tmp_path / "paper.log").read_text()


def test_names_stay_text_in_latex(as_pdf, tmp_path):
    names = [SPECIALS, "cafe\u0301 Müller\u202fß", "猫 run"]
    for place, name in enumerate(names):
        (tmp_path / f"{name}.tsv").write_text(f"epoch hours top1 flipAveraged\n0 1 {70 - place} 1\n")
    lines, bold, said = as_pdf(*(tmp_path / f"{name}.tsv" for name in names))
    # LaTeX's default fonts draw an underscore as a rule, and have only curly quotes and accents for some others.
    assert lines[1].replace(" ", "").startswith('1ab&50%#1$x${y}\\input{z}\u0303\u02c6<b>|"q"--x!\u2018[1]')
    assert lines[2].startswith("2 café Müller ß 1 69.00")
    assert lines[3].startswith("3 [U+732B] run") and "no letter for U+732B" in said
    assert (lines[4], bold) == ("All scores are flip-averaged.", ["70.00"])


@given(st.text("a\\&%#_{}$ \n\x00é\u0301猫\U0001f600-"))
def test_any_text_is_one_line_of_ascii_that_ends_no_cell(text):
    escaped = latex_text(text)
    assert escaped.isascii() and escaped.isprintable()
    assert [escaped.count(each) for each in "&%#_"] == [escaped.count(f"\\{each}") for each in "&%#_"]


def test_names_stay_text_in_csv(as_csv, tmp_path):
    out = make_seeds(tmp_path / "sweep", "=1+1", [70.0], {"teacher": '@a,"猫"\n', "arch_options.shift": -1})
    make_seeds(out, "b", [60.0])
    first, second = as_csv(out)
    assert (first["name"], first["teacher"], first["arch_options.shift"]) == ("'=1+1", '\'@a,"猫"\\n', "-1")
    assert second["arch_options.shift"] == ""


def test_an_older_run_and_other_trainers_show_what_is_known(as_csv, as_pdf, tmp_path):
    (tmp_path / "summary.csv").write_text("epoch,train_loss,eval_top1,eval_top5\n0,1,70.123456,90\n")
    runs = ROOT / "tests/format-1/run", tmp_path / "summary.csv"
    old, timm = as_csv(*runs)
    assert (old["parameters"], old["multiply_adds"], old["images_seen"]) == ("", "", "72")
    assert (timm["final_top1_mean"], timm["final_top1_sd"], timm["hours_mean"]) == ("70.12346", "", "")
    lines, bold, _ = as_pdf(*runs)
    assert (lines[0], bold) == ("# Setting Seeds Top-1 Top-5 Images Hours", [])


def test_settings_that_differ_in_many_keys_go_by_their_names(cli, tmp_path):
    make_seeds(make_seeds(tmp_path / "runs", "small", [70.0, 71.0]), "big", [72.0], schedule="fast-resnet50")
    cli("report", tmp_path / "runs", "--latex", tmp_path / "table.tex").ok()
    assert "\n2 & small & 2 & 70.50 $\\pm$ 0.71 &" in (tmp_path / "table.tex").read_text()


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0"), (950, "950"), (999_499, "999K"), (999_600, "1.00M"), (115_305_030, "115M")]
)
def test_large_counts_have_three_digits(count, text):
    assert _with_prefix(count) == text


def test_only_an_earlier_table_is_replaced(cli, tmp_path):
    run = make_run(tmp_path / "run")
    for name in ("summary.csv", "paper.tex"):
        (tmp_path / name).write_text(TABLE)
    before = files_of(tmp_path)
    cli("report", "--csv", tmp_path / "summary.csv", run, "--latex", tmp_path / "new.tex").refused("did not write it")
    cli("report", run, "--latex", tmp_path / "paper.tex", "--csv", tmp_path / "new.csv").refused("did not write it")
    cli("report", run, "--latex", tmp_path / "table.pdf").refused(".tex")
    assert files_of(tmp_path) == before
    for _ in range(2):
        cli("report", run, "--csv", tmp_path / "new.csv", "--latex", tmp_path / "new.tex").ok()
