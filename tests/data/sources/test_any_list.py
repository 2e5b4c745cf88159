"""Properties of the readers of label lists and class lists, on made and on mangled files."""

import csv
import io
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.fuzz.labels import READERS
from fastimagenet.data.sources.tables import label_rows
from fastimagenet.data.sources.text_table import TextTable
from fastimagenet.utils.class_lists import ClassList

WORDS = st.from_regex(r"[a-zé猫]{1,6}( [a-z']{1,6}){0,2}", fullmatch=True)


@pytest.mark.parametrize("reader", READERS)
def test_mangled_lists_give_sound_classes_or_a_message(tmp_path, reader):
    (check, seeds), chance, accepted = READERS[reader], random.Random(0), 0
    for _ in range(1500):
        content, other = bytearray(chance.choice(seeds)), chance.choice(seeds)
        for _ in range(chance.randrange(3)):
            at, start = chance.randrange(len(content) + 1), chance.randrange(len(other))
            content[at : at + chance.randrange(6)] = other[start : start + chance.randrange(8)]
        accepted += check(bytes(content), tmp_path / "list")
    assert 300 < accepted < 1400


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("piece", [b" ", b"1", b",", b'"', b"a/", b"[", b".jpg ", b"1 ", b'{"a":', b"a,\n"])
def test_long_runs_are_read_or_refused(tmp_path, reader, piece):
    """A pattern that backtracks would never get through these."""
    for before, after in ((b"", b""), (b"x", b"x.jpg,1\n"), (b"a.jpg ", b"x\n"), (b"id,a,b", b"\n1,0,1\n" * 300)):
        READERS[reader][0](before + piece * 200_000 + after, tmp_path / "list")


@settings(derandomize=True, max_examples=60)
@given(st.lists(WORDS, min_size=1, max_size=5), st.sampled_from(",;\t|"), st.permutations(range(3)), st.booleans())
def test_a_table_that_the_csv_module_writes_is_read_back(labels, separator, order, quote_all):
    rows = [(f"{n}.jpg", label, ("train", "val")[n % 2]) for n, label in enumerate(labels)]
    quoting = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator="\n")
    writer.writerows([row[n] for n in order] for row in [("file", "label", "split"), *rows])
    assert list(label_rows(TextTable(text.getvalue(), "list"))) == rows


@settings(derandomize=True, max_examples=60)
@given(st.lists(WORDS, min_size=2, max_size=5, unique=True), st.booleans())
def test_each_form_of_a_class_list_keeps_its_order(names, numbered):
    backwards = list(enumerate(names))[::-1]
    texts = ["\n".join(names), json.dumps(names), json.dumps(dict(backwards))]
    texts += ["\n".join(form.format(*each) for each in backwards) for form in ("{0},{1}", "{1} {0}")]
    for text in texts:
        assert list(ClassList(text, "list").choose(["0"] if numbered else names, numbered)) == names
