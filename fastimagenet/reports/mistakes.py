"""An evaluation's mistakes: each class's figures as a table, and a page of the pictures."""

import csv
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.reader import Store
from fastimagenet.errors import csv_text, one_line
from fastimagenet.inference.answers import Answers, AnyAnswers, MultiLabelAnswers, short_titles
from fastimagenet.reports.galleries import PAGE_BYTES, as_json, thumbnail, within, write_gallery
from fastimagenet.utils.files import write_result

CSV_START = "class,title,images,"
PAGE_START = "<!doctype html><!-- fastimagenet evaluate -->"
LIST_BYTES = 3_000_000  # for the mistakes' classes, and as much again for their files' names
MAX_PICTURES = 3000
FIRST_PICTURES = 120
WORST_CLASSES = 10
PICTURES_A_WORST_CLASS = 50
PAIRS_WITH_PICTURES = 25
PICTURES_A_PAIR = 4
PICTURES_A_SCORE = 60


def class_records(answers: AnyAnswers) -> list[dict[str, Any]]:
    """Return each class's figures, worst first, for JSON and CSV."""
    records = []
    for row in answers.by_class():
        figures = row._asdict()
        name = answers.classes[figures.pop("label")]
        if "mistaken_for" in figures:
            figures["mistaken_for"] = answers.classes[figures["mistaken_for"]] if figures["times"] else None
        records.append({"class": name, "title": answers.titles.get(name), **figures})
    return records


def confusion_records(answers: Answers) -> list[dict[str, Any]]:
    return [
        {"class": answers.classes[label], "mistaken_for": answers.classes[answer], "times": times}
        for label, answer, times in answers.confusions()
    ]


def class_table(answers: AnyAnswers) -> tuple[list[str], list[list[str]]]:
    titles = short_titles(answers.titles)

    def named(label: int) -> str:
        name = answers.classes[label]
        return one_line(f"{name} {titles[name]}" if titles.get(name) else name)

    if isinstance(answers, MultiLabelAnswers):
        return ["class", "images", "AP", "F1", "precision", "recall", "missed", "extra"], [
            [
                *(named(row.label), f"{row.images:,}"),
                *("-" if each is None else f"{each:.1f}" for each in (row.ap, row.f1, row.precision, row.recall)),
                *(f"{row.missed:,}", f"{row.extra:,}"),
            ]
            for row in answers.by_class()
        ]
    return ["class", "images", "top-1", "top-5", "most often taken for"], [
        [
            *(named(row.label), f"{row.images:,}", f"{row.top1:.1f}", f"{row.top5:.1f}"),
            f"{named(row.mistaken_for)} ({row.times:,})" if row.times else "",
        ]
        for row in answers.by_class()
    ]


def write_class_csv(answers: AnyAnswers, path: Path) -> None:
    records = class_records(answers)
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(records[0])
    for record in records:
        writer.writerow(csv_text(cell) if isinstance(cell, str) else cell for cell in record.values())
    write_result(path, text.getvalue())


class _Contents(NamedTuple):
    """What the page has that depends on the kind of store."""

    names: list[str]  # of the classes, by the numbers that the rest gives them
    classes: list[list]  # the rows of the table, worst first, each beginning with its class
    mistakes: list[int]  # rows of the answers, most confident first
    described: Callable[[int], list]  # a mistake, as the page's script reads it
    classes_of: Callable[[int], list[int]]  # those that lead to a mistake
    pictured_too: Iterable[int] = ()


def write_mistakes_page(
    answers: AnyAnswers,
    title: str,
    description: str,
    figures: Sequence[tuple[str, str]],
    path: Path,
    labels: Path | None = None,
) -> None:
    """`figures` are the headline numbers, each after its name. `labels` is the file of several right labels."""
    contents = _multi_label(answers) if isinstance(answers, MultiLabelAnswers) else _single_label(answers)
    short = short_titles(answers.titles)
    data: dict[str, Any] = {
        "names": [
            [one_line(text) for text in (name, answers.titles.get(name, ""), short.get(name, ""))]
            for name in contents.names
        ],
        "classes": contents.classes,
    }
    listed = dict(within(LIST_BYTES, ((row, contents.described(row)) for row in _by_priority(contents))))
    files = dict(within(LIST_BYTES, ((row, one_line(answers.names[row])) for row in listed)))
    shown = [row for row in contents.mistakes if row in listed]
    data["mistakes"] = [[files.get(row, ""), *listed[row]] for row in shown]
    images = StoredImages(Store(answers.store), "val", answers.size)
    drawn = ((row, thumbnail(images, int(answers.indices[row]))) for row in islice(files, MAX_PICTURES))
    pictures = dict(within(PAGE_BYTES - len(as_json(data)), drawn))
    data["pictures"] = {place: pictures[row] for place, row in enumerate(shown) if row in pictures}
    write_gallery(
        "mistakes_page.html",
        PAGE_START,
        data,
        path,
        title=f"Mistakes of {one_line(title)}",
        description=one_line(description),
        figures=[(one_line(name), value) for name, value in figures],
        mistakes=len(contents.mistakes),
        listed=len(listed),
        named=len(files),
        pictures=len(pictures),
        multi_label=isinstance(answers, MultiLabelAnswers),
        labels_file=labels and one_line(labels.name),
    )


def _single_label(answers: Answers) -> _Contents:
    mistakes = answers.mistakes(by_either_score=True).tolist()
    labels = answers.labels.tolist()
    first = answers.choices[:, 0].tolist()
    # A right label may be a class that the network cannot choose. Those come after its own.
    others = sorted({name for right in answers.right_labels.values() for name in right if right[name] is None})
    number_of = {name: number for number, name in enumerate(others, len(answers.classes))}

    def described(row: int) -> list:
        plain = [labels[row], first[row], round(100 * float(answers.confidence[row]), 1)]
        if not answers.right_labels:
            return plain
        right = answers.right_labels.get(row, {})
        return [*plain, [number_of[name] if right[name] is None else right[name] for name in right]]

    of_pair: dict[tuple[int, int], list[int]] = {pair[:2]: [] for pair in answers.confusions()[:PAIRS_WITH_PICTURES]}
    for row in mistakes:
        of_pair.get((labels[row], first[row]), []).append(row)
    by_file = [row for row in mistakes if row in answers.right_labels and not answers.accepted(row)[0]]
    only_by_file = [row for row in by_file if labels[row] == first[row]]
    for_pairs = (row for rows in of_pair.values() for row in rows[:PICTURES_A_PAIR])
    pictured_too = chain(by_file[:PICTURES_A_SCORE], only_by_file[:PICTURES_A_SCORE], for_pairs)
    classes = [[row.label, row.images, round(row.top1, 3), round(row.top5, 3)] for row in answers.by_class()]
    return _Contents([*answers.classes, *others], classes, mistakes, described, lambda row: [labels[row]], pictured_too)


def _multi_label(answers: MultiLabelAnswers) -> _Contents:
    def with_probabilities(row: int, is_listed: np.ndarray) -> list[list]:
        return [[label, _rounded(100 * answers.probabilities[row, label])] for label in is_listed.nonzero()[0].tolist()]

    def described(row: int) -> list:
        found = answers.labels[row] & ~answers.missed[row]
        return [with_probabilities(row, each) for each in (answers.missed[row], answers.extra[row], found)]

    def classes_of(row: int) -> list[int]:
        return np.flatnonzero(answers.missed[row] | answers.extra[row]).tolist()

    classes = [[row.label, row.images, _rounded(row.ap), row.missed, row.extra] for row in answers.by_class()]
    return _Contents(answers.classes, classes, answers.mistakes().tolist(), described, classes_of)


def _rounded(percent: float | None) -> float | None:
    return None if percent is None or np.isnan(percent) else round(float(percent), 1)


def _by_priority(contents: _Contents) -> list[int]:
    """Order the mistakes so that those which a reader opens first get pictures. The worse a class, the more it gets."""
    rank_of = {row[0]: rank for rank, row in enumerate(contents.classes)}
    counts: dict[int, int] = defaultdict(int)

    def cost(label: int) -> int:
        counts[label] += 1
        is_among_worst = rank_of[label] < WORST_CLASSES and counts[label] <= PICTURES_A_WORST_CLASS
        return 0 if is_among_worst else counts[label] * (rank_of[label] + 1)

    costs = {row: min(map(cost, contents.classes_of(row))) for row in contents.mistakes}
    by_cost = sorted(costs, key=costs.__getitem__)
    worst = (row for row in by_cost if not costs[row])
    return list(dict.fromkeys(chain(contents.mistakes[:FIRST_PICTURES], worst, contents.pictured_too, by_cost)))
