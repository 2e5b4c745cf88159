import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastimagenet.errors import UserError
from fastimagenet.reports import logs
from fastimagenet.reports.logs import Hints, Metric, Unit
from fastimagenet.reports.report import read_results
from fastimagenet.runs.metrics import Row, Target, console_lines, format_tsv

ROWS = [Row(0, 0.5, 40.25, 70.5), Row(1, 1.25, 76.5, 93.0), Row(2, 1.5, 76.0, 93.25)]
TSV = format_tsv(ROWS)
HEADER, *LINES = TSV.splitlines(keepends=True)
REMARKS = ["", "Image size: 128", "    ~~~~~~^^^^", "# 3 2.0 80 95", "Top1 by epoch"]
NOISE = [
    *REMARKS,
    "Changing LR from 2.23 to 2.24",
    "Epoch: [0][10/157]\tTime 0.2 (0.3)\tLoss 6.9 (6.9)",
    "2018-08-01 12:00:01 INFO saved",
    "Finished epoch 3 in 0.2 hours top1 45",
    "4 workers started",
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "out.log"


@pytest.fixture(scope="module")
def read(path):
    def results(text, **hints):
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return read_results(path, Hints(**hints))

    return results


def log(rows, **options):
    return "".join(f"{line}\n" for line in console_lines(rows, **options))


@st.composite
def tables(draw):
    first, hours, rows = draw(st.sampled_from([0, 1])), 0, []
    for epoch in range(first, first + draw(st.integers(1, 6))):
        hours += draw(st.integers(1, 300_000))
        top1, top5 = sorted(draw(st.lists(st.integers(1001, 100_000), min_size=2, max_size=2)))
        rows.append(Row(epoch, hours / 100_000, top1 / 1000, top5 / 1000))
    return rows


@given(tables(), st.permutations(range(4)), st.data())
def test_any_spelling_of_a_table_reads_the_same(read, rows, order, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    gap, mark, quote = pick("\t", "\t\t", " ", "   ", ",", ", ", ";"), pick("", "~~", "[rank0]: ~~"), pick("", '"')
    point = "." if "," in gap else pick(".", ",")
    header = ("Epoch", "hours", *pick(("top1", "top5"), ("top1Accuracy", "top5Accuracy")))
    lines = [pick("ResNet-50, 8 GPUs", "epoch, hours and top1 of run 2", "")]
    for cells in (header, *rows):
        lines += [
            mark + gap.join(quote + str(cells[n]).replace(".", point) + quote for n in order),
            pick(*(NOISE if mark else REMARKS)),
        ]
    (result,) = read(pick("", "\ufeff") + pick("\n", "\r\n").join([*lines, ""]))
    # Console logs count from 0, so one whose only row is epoch 1 has not validated its first epoch.
    epochs = 2 if mark and [row.epoch for row in rows] == [1] else len(rows)
    assert (result.rows, result.epochs, result.notes) == (rows, epochs, [])


@given(tables(), st.booleans(), st.booleans())
def test_our_files_cut_anywhere_give_no_wrong_figure(read, rows, as_log, flipped):
    text = log([Row(0, 0.0, 2.0, 3.0), *rows[1:]], flip_averaged=flipped) if as_log else format_tsv(rows, flipped)
    (whole,) = read(text)
    assert whole.flip_averaged == flipped
    for end in range(text.index("\n") + 1 if as_log else text.rindex("\n", 0, -1), len(text), 1 + as_log):
        (cut,) = read(text[:end])
        if as_log or len(rows) > 2:
            assert cut.rows == whole.rows[: len(cut.rows)]
            assert len(cut.rows) >= text[:end].count("\n") - 1


@given(st.lists(st.sampled_from([*TSV.splitlines(), *'\n\n\n\t,;"%#\r\0', "~~", "1e999", "-1", "nan", "0.5", "top1"])))
def test_a_jumble_is_read_soundly_or_refused(read, pieces):
    try:
        results = read(HEADER + "".join(pieces))
    except UserError as error:
        assert "out.log, line " in str(error)
        return
    for result in results:
        assert [row.epoch for row in result.rows] == sorted({row.epoch for row in result.rows})
        assert all(0 <= row.top1 <= 100 for row in result.rows)


@pytest.mark.parametrize(
    "text",
    [
        TSV.rstrip("\n"),
        TSV.replace("\n", "\r"),
        HEADER + "".join(reversed(LINES)),
        "Results;;;;\n;;;;\n" + TSV.replace("\t", ";").replace(".", ",").replace("\n", ";\n") + ";;;;\n",
        ",epoch,hours,top1,top5\n" + "".join(f"{n + 7},{line}".replace("\t", ",") for n, line in enumerate(LINES)),
        "Epoch\tHours\tTop-1 accuracy (%)\tTop-5 accuracy (%)\tnote\n" + "".join(LINES).replace("\n", "%\tok\n"),
        TSV + "3\t2.0\t\t\n",
        log(ROWS).replace("~~", '"~~').replace("\t", '","').replace("\n", '"\n'),
        log(ROWS).replace("~~", " 45%|###  | 9/20\r\x1b[2K~~").replace("\n", "\x1b[0m\n"),
        b"caf\xe9\n" + log(ROWS).encode(),
        "".join(line * 3 for line in log(ROWS).splitlines(keepends=True)),
    ],
)
def test_files_as_people_have_them(read, text):
    (result,) = read(text)
    assert (result.rows, result.notes) == (ROWS, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TSV + "3\t2.0\tnan\t93\n", "line 5: expected a number"),
        (TSV + "3\t2.0\t\t93\n", "line 5: expected a number"),
        (TSV + "#REF!\t2.0\t76\t93\n", "line 5: expected a number"),
        (log(ROWS) + "~~3 Killed\n", "line 5: expected a number"),
        (TSV + "-3\t2.0\t76\t93\n", "line 5: the epoch"),
        (TSV + "1,000\t2.0\t76\t93\n", "line 5: the comma"),
        (TSV + "3\t-2\t76\t93\n", "line 5: the hours"),
        (TSV + "3\t1,234\t76.5\t93.5\n", "line 5: the comma"),
        (TSV + "3\t2.0\t93\t76\n", "line 5: top-1 .* above top-5"),
        (TSV + "3\t0.4\t76\t93\n", "line 5: the hours fall"),
        (TSV + "2\t0.4\t76\t93\n", "line 5: the hours fall from 1.5"),
        (TSV.replace("top5", "top1"), "line 1: the header has two top1"),
        (log(ROWS, header=False), "has no table.*follows ~~"),
        (log(ROWS[:2], header=False) + log(ROWS[2:]), "line 1: this row has no header"),
        (TSV + "Changing LR from 2.23 to 2.24\n", "line 5: expected a number"),
        (TSV + log(ROWS), "line 1: a table begins here"),
        (TSV + "3,2.0,76,93\n", "line 5: expected a number"),
        ("epoch,hours,top1,top5\n0,0,5,40,70\n", "line 2: expected a number"),
        ("epoch loss top1 top5 lr\n0 40 70 90\n", "line 2: expected a number"),
        (log(ROWS[:1]) + log([Row(1, 0.25, 76.5, 93.0)]), "line 4: the hours fall.*also after a resume"),
        (log(ROWS) + log([Row(0, 0.25, 30.0, 60.0)]), "line 6: the hours fall.*a file of its own"),
        (log(ROWS) + log([Row(3, 2.0, 77.0, 94.0)], flip_averaged=True), "line 5: this has other columns"),
        (HEADER + "0\t1\t0.76\t93\n", "line 2: top-1 never passes"),
        (",epoch,hours,top1,top5\n7,8,9,,93\n", "line 2: expected a number"),
        (TSV.encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_is_ambiguous_is_refused(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_limits(read, monkeypatch):
    monkeypatch.setattr(logs, "MAX_ROWS", 2)
    with pytest.raises(UserError, match="over 2 rows"):
        read(TSV)
    monkeypatch.setattr(logs, "MAX_TABLE_BYTES", 50)
    with pytest.raises(UserError, match="too large"):
        read(TSV)


def test_a_last_line_that_may_be_cut_is_named(read):
    (fixed,), (free,) = read(TSV[:-3]), read(HEADER + "0\t1\t40\t70\n1\t2\t76\t92.55\n2\t3\t76\t93.1")
    assert fixed.rows == ROWS[:2] and "line 4: left out" in fixed.notes[0]
    assert free.best("top5") == 93.1 and "line 4" in free.notes[0]


def test_fractions(cli, read, path):
    fractions = HEADER + "0\t1\t0.4\t0.57\n1\t2\t0.76\t0.93\n"
    assert read(fractions, unit=Unit.FRACTION)[0].rows == [Row(0, 1, 40, 57), Row(1, 2, 76, 93)]
    cli("report", path).refused("line 3", "93% or 0.93%", "--unit")
    assert cli("report", path, "--unit", "percent", "--json").json()[0]["best_top5"] == 0.93
    assert read(TSV, unit=Unit.FRACTION)[0].rows == ROWS


def test_top5_under_the_top1_header(cli, read, path):
    early, late = "~~epoch\thours\ttop1Accuracy\n\n~~0\t0.03\t26.712\n", "~~1\t1.8\t93.012\n"
    with pytest.raises(UserError, match="--lone-accuracy"):
        read(early + "\n * Prec@1 10.500 Prec@5 26.712\n")
    assert read(early + late, lone_accuracy=Metric.TOP1)[0].best("top1") == 93.012
    cli("report", path).refused("line 1", "August 2018", "--lone-accuracy")
    (summary,) = cli("report", path, "--lone-accuracy", "top5", "--json").json()
    assert (summary["best_top1"], summary["best_top5"], summary["hours_to_target"]) == (None, 93.012, 1.8)
    (table,) = read(early.replace("~~", ""))
    assert (table.rows, table.notes) == ([Row(0, 0.03, 26.712, None)], [])
    assert "--lone-accuracy" in read((early + late).replace("~~", ""))[0].notes[0]


def test_a_resume_counts_the_later_rows(read):
    again = [ROWS[0], Row(1, 2.0, 76.5, 92.9)]
    (result,) = read(log(ROWS) + log(again))
    assert result.rows == again and result.first_to_reach(Target()) is None
    assert "line 7" in result.notes[0]


def test_an_epoch_that_is_validated_twice_keeps_the_first_time_to_target(read):
    rows = [Row(1, 1.0, 75.0, 92.5), Row(2, 2.5, 76.4, 93.1), Row(2, 2.6, 76.5, 92.9), Row(3, 3.0, 76.0, 93.3)]
    (result,) = read(format_tsv(rows))
    assert (result.rows, result.epochs, result.best("top1")) == (rows, 3, 76.5)
    assert result.first_to_reach(Target()).hours == 2.5
    assert result.first_to_reach(Target("top1", 76.5)).hours == 2.6
    assert "line 4: this epoch was validated before" in result.notes[0]


def test_a_resume_that_repeats_a_result_keeps_its_first_time(read):
    (result,) = read(log(ROWS[:2]) + log([ROWS[1]._replace(hours=1.4), ROWS[2]]))
    assert (result.rows, result.notes) == (ROWS, [])


@pytest.mark.parametrize("point", ".,")
def test_fractional_epochs_are_epochs_done(cli, read, path, point):
    read(HEADER + "0\t0.01\t0.1\t0.5\n2.9\t0.3\t76\t93.1\n4.00384\t0.5\t76.5\t93.2\n".replace(".", point))
    (summary,) = cli("report", path, "--json").json()
    assert (summary["epochs"], summary["epochs_to_target"], summary["hours_to_target"]) == (4.00384, 2.9, 0.3)
    *table, sentence = cli("report", path).ok().out.splitlines()
    assert [line.split()[0] for line in table] == ["epoch", "0", "2.9", "4.00384"]
    assert "in epoch 2.9, after 0.30000 hours" in sentence


@pytest.mark.parametrize(("numbers", "epochs"), [((4, 9, 11), 12), ((1, 3, 4), 5), ((5, 10, 15), 15), ((1, 2), 2)])
def test_epochs_are_those_trained(read, numbers, epochs):
    rows = [Row(number, number, 40, 70) for number in numbers]
    assert read(format_tsv(rows))[0].epochs == read(log(rows))[0].epochs == epochs


def test_the_lines_that_training_writes():
    assert console_lines(ROWS[:1]) == ["~~epoch\thours\ttop1\ttop5", "~~0\t0.50000\t40.250\t70.500"]
    assert console_lines(ROWS[:1], True, header=False) == ["~~0\t0.50000\t40.250\t70.500\t1"]
    assert format_tsv([], True) == "epoch\thours\ttop1Accuracy\ttop5Accuracy\tflipAveraged\n"


@pytest.mark.parametrize("header", ["epoch,hours,top1,top5\t", "epoch,hours,top1,top5,notes; links"])
def test_another_separator_in_a_header_loses_no_rows(read, header):
    first, *later = (",".join(map(str, row)) for row in ROWS)
    (result,) = read("\n".join([header, first, "epoch,hours,top1,top5", *later, ""]))
    assert result.rows == ROWS
