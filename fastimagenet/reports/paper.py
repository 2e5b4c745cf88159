"""Tables for a paper, with a row for each setting: CSV with every digit, and LaTeX."""

import csv
import io
import logging
import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastimagenet.errors import csv_text, some_of
from fastimagenet.reports import formatting
from fastimagenet.reports.settings import Setting, rankings, varied_keys
from fastimagenet.runs.metrics import Target
from fastimagenet.utils.files import write_result

log = logging.getLogger(__name__)

# Only a file that begins with these is replaced.
CSV_START = "setting,name,"
LATEX_START = "% Written by fastimagenet report."

_LATEX_VALUE_LENGTH = 30
_BLANK = "--"
_FITTED = (
    r"{\small\setlength{\tabcolsep}{4pt}\providecommand{\resizebox}[3]{#3}%",
    r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
)
# All of these work in LaTeX's default font encoding and in T1, with no package.
_SYMBOLS = {
    **{each: f"\\{each}" for each in "#$%&_{}"},
    **{each: f"{{{each}}}" for each in "`'"},  # the braces prevent ligatures
    '"': r"\texttt{\char34}",
    **{
        each: f"\\{name}{{}}"
        for each, name in {
            "\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "<": "textless", ">": "textgreater",
            "|": "textbar", "…": "dots", "\N{EN DASH}": "textendash", "\N{EM DASH}": "textemdash", "ß": "ss",
            "æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L",
        }.items()
    },
    **{
        each: f"$\\{name}$"
        for each, name in {
            "±": "pm", "\N{MULTIPLICATION SIGN}": "times", "\N{GREEK SMALL LETTER ALPHA}": "alpha", "β": "beta",
            "\N{GREEK SMALL LETTER GAMMA}": "gamma", "ε": "epsilon", "η": "eta", "λ": "lambda", "μ": "mu", "τ": "tau",
        }.items()
    },
}  # fmt: skip
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def write_csv(settings: Sequence[Setting], target: Target | None, path: Path) -> None:
    figures = [
        f"{which}_{measure.key}"
        for measures in formatting.kinds_of_measures(settings)
        for which in ("final", "best")
        for measure in measures
    ]
    keys = varied_keys(settings)
    rows = [_csv_row(setting, keys, figures, target) for setting in settings]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(csv_text, rows[0]))
    writer.writerows(map(_csv_cell, row.values()) for row in rows)
    write_result(path, text.getvalue())


def _csv_row(setting: Setting, keys: Sequence[str], figures: Sequence[str], target: Target | None) -> dict[str, Any]:
    row = {"setting": setting.number, "name": formatting.name_of(setting)}
    row |= {key: setting.keys.get(key) for key in keys}
    row |= {"seeds": len(setting.counted), "diverged": setting.diverged}
    spreads = {figure: setting.spread(figure) for figure in (*figures, "hours")}
    if target:
        spreads["hours_to_target"] = setting.hours_to(target)
    for figure, spread in spreads.items():
        row |= {f"{figure}_mean": spread and spread.mean, f"{figure}_sd": spread and spread.sd}
    images = _mean(setting, "images_seen")
    run = setting.runs[0]
    return row | {
        "parameters": setting.of_network("parameters"),
        "multiply_adds": setting.of_network("multiply_adds"),
        "image_size": setting.of_network("counted_at"),
        "images_seen": images and round(images),
        "ranked_with": setting.rivals[0].number,
        "p_value": setting.p_value,
        "verdict": setting.verdict,
        "flip_averaged": run.flip_averaged,
        "held_out": run.held_out,
        "left_out": run.left_out,
    }


def _csv_cell(value: Any) -> Any:
    """A negative number is no formula, so it stays a number."""
    return value if value is None or type(value) in (int, float) else csv_text(formatting.format_value(value))


def write_latex(settings: Sequence[Setting], path: Path) -> None:
    """Write a `tabular`, to be put in a table of the user's own. The file is ASCII, and needs only booktabs."""
    keys = formatting.key_columns(settings, _LATEX_VALUE_LENGTH)
    if not 0 < len(keys) <= formatting.MAX_KEY_COLUMNS:
        keys = {}
    figures = _figure_columns(settings)
    marks = {each.runs[0].marks for each in settings}
    common_marks = marks.pop() if len(marks) == 1 else ""
    notes = [_note_on(each, common_marks) for each in settings]
    header = [r"\#", *map(latex_text, keys or ["Setting"]), *figures, *["Notes"] * any(notes)]
    alignment = "r" + "l" * max(len(keys), 1) + "r" * len(figures) + "l" * any(notes)

    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", _latex_row(header)]
    for place, setting in enumerate(settings):
        if keys and setting.keys:
            names = [latex_text(values[place]) for values in keys.values()]
        else:
            name = latex_text(formatting.name_of(setting))
            names = [rf"\multicolumn{{{len(keys)}}}{{l}}{{{name}}}" if len(keys) > 1 else name]
        lines += [r"\midrule"] * (setting is setting.rivals[0])
        cells = [column[place] for column in figures.values()]
        lines.append(_latex_row([str(setting.number), *names, *cells, *[notes[place]] * any(notes)]))
    lines.append(r"\bottomrule")
    footnotes = [f"All scores are {common_marks.strip()[1:-1].replace(') (', ', ')}."] if common_marks else []
    if len(rankings(settings)) > 1:
        footnotes.append("Only rows within one block are compared, since the scored images may differ.")
    lines += [_latex_row([rf"\multicolumn{{{len(header)}}}{{l}}{{\footnotesize {each}}}"]) for each in footnotes]
    text = "\n".join([*_latex_comments(settings), *_FITTED, *lines, r"\end{tabular}}}", ""])
    if spelt := dict.fromkeys(re.findall(r"\{\[\}(U\+\w+)\]", text)):
        log.warning("pdflatex has no letter for %s, so %s has such codes in some names.", some_of(spelt), path)
    write_result(path, text)


def latex_text(text: str) -> str:
    """Return ASCII that LaTeX sets as `text`. A letter that pdflatex lacks is spelt as its code, such as [U+732B]."""
    escaped = "".join(map(_latex_letter, unicodedata.normalize("NFC", text)))
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # or two would be set as one dash or quote


def _latex_letter(letter: str) -> str:
    if letter in _SYMBOLS:
        return _SYMBOLS[letter]
    if letter.isspace():
        return " "
    if letter.isascii() and letter.isprintable():
        return letter
    parts = unicodedata.normalize("NFD", letter)
    if parts[0].isascii() and parts[0].isalpha() and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    return f"{{[}}U+{ord(letter):04X}]"


def _latex_comments(settings: Sequence[Setting]) -> list[str]:
    """Return what a caption would say."""
    sizes = sorted({size for each in settings if (size := each.of_network("counted_at"))})
    sentences = [
        "Scores are in percent, from each run's last validation: the mean and the sample's standard deviation over",
        "seeds, with the best mean in bold. Images and hours are the mean for one run.",
        *[f"MACs are multiply-adds for one image, at {some_of(sizes)} pixels."] * bool(sizes),
        *formatting.scoring_remarks(settings),
    ]
    return [
        f"{LATEX_START} It needs booktabs, and with graphicx it shrinks to fit.",
        *(f"% {each}" for each in sentences),
    ]


def _figure_columns(settings: Sequence[Setting]) -> dict[str, list[str]]:
    """A column that no setting has a figure for is left out."""
    columns = {"Seeds": [formatting.seeds_of(each) for each in settings]}
    for key, name, _ in (each for measures in formatting.kinds_of_measures(settings) for each in measures):
        columns[name.replace("top", "Top")] = [_score_cell(each, f"final_{key}") for each in settings]
    columns["Params"] = [_with_prefix(each.of_network("parameters")) for each in settings]
    columns["MACs"] = [_with_prefix(each.of_network("multiply_adds")) for each in settings]
    columns["Images"] = [_with_prefix(_mean(each, "images_seen")) for each in settings]
    columns["Hours"] = [_three_digits(_mean(each, "hours")) for each in settings]
    return {name: cells for name, cells in columns.items() if set(cells) != {_BLANK}}


def _score_cell(setting: Setting, figure: str) -> str:
    if not (spread := setting.spread(figure)):
        return _BLANK
    means = [each.mean(figure) for each in setting.rivals if each.sound and each.values(figure)]
    is_best = setting.sound and len(means) > 1 and math.isclose(spread.mean, max(means), rel_tol=1e-12)
    text = latex_text(formatting.format_spread(spread))
    return rf"\textbf{{{text}}}" if is_best else text


def _note_on(setting: Setting, common_marks: str) -> str:
    state = f"{setting.diverged} diverged" if setting.diverged else "" if setting.counted else setting.verdict
    return (state + setting.runs[0].marks.removeprefix(common_marks)).strip()


def _mean(setting: Setting, figure: str) -> float | None:
    return setting.mean(figure) if setting.values(figure) else None


def _with_prefix(count: float | None) -> str:
    """Such as 950, 25.6M or 4.09G."""
    if count is None:
        return _BLANK
    rounded = float(f"{count:.3g}")
    thousands = min((len(f"{rounded:.0f}") - 1) // 3, 4)
    return _three_digits(rounded / 1000**thousands) + "KMGT"[thousands - 1] if thousands else f"{rounded:.0f}"


def _three_digits(value: float | None) -> str:
    if value is None:
        return _BLANK
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:.{max(2 - exponent, 0)}f}"


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"
