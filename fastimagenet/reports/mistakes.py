"""An evaluation's mistakes: accuracy by class as a table, and a page of the pictures."""

import base64
import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup
from PIL import Image

from fastimagenet import __version__
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.pixels.crops import CROP, render_crops
from fastimagenet.data.store.reader import Store
from fastimagenet.errors import csv_text, one_line
from fastimagenet.inference.answers import NO_ANSWER, Answers
from fastimagenet.utils.files import write_result

CSV_HEADER = "class,title,images,top1,top5,mistaken_for,times"
PAGE_START = "<!doctype html><!-- fastimagenet evaluate -->"
PAGE_BYTES = 9_500_000  # for all the data
LIST_BYTES = 4_000_000  # for the mistakes without their pictures
MAX_PAIRS = 50_000
MAX_PICTURES = 1500
FIRST_PICTURES = 300
PAIRS_WITH_PICTURES = 25
PICTURES_A_PAIR = 4
PICTURE_SIDE = 192
PICTURE_QUALITY = 55
_TITLE_LENGTH = 30


def class_table(answers: Answers) -> tuple[list[str], list[list[str]]]:
    def named(label: int) -> str:
        name = answers.classes[label]
        return one_line(f"{name} {title}" if (title := _short_title(answers, name)) else name)

    return ["class", "images", "top-1", "top-5", "most often taken for"], [
        [
            *(named(row.label), f"{row.images:,}", f"{row.top1:.1f}", f"{row.top5:.1f}"),
            f"{named(row.mistaken_for)} ({row.times:,})" if row.times else "",
        ]
        for row in answers.by_class()
    ]


def write_class_csv(answers: Answers, path: Path) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in answers.by_class():
        name = answers.classes[row.label]
        other = "" if row.mistaken_for == NO_ANSWER else answers.classes[row.mistaken_for]
        title = answers.titles.get(name, "")
        writer.writerow([csv_text(name), csv_text(title), row.images, row.top1, row.top5, csv_text(other), row.times])
    write_result(path, f"{CSV_HEADER}\n{text.getvalue()}")


def write_mistakes_page(
    answers: Answers, title: str, description: str, figures: Sequence[tuple[str, str]], path: Path
) -> None:
    """`figures` are the headline numbers, each after its name."""
    mistakes = answers.mistakes().tolist()
    pairs = answers.confusions()
    # A right label may be a class that the network cannot choose. Those come after its own.
    others = sorted({name for right in answers.right_labels.values() for name in right if right[name] is None})
    names = [*answers.classes, *others]
    number_of = {name: number for number, name in enumerate(names)}
    data: dict[str, Any] = {
        "names": [[one_line(name), one_line(_short_title(answers, name))] for name in names],
        "classes": [[row.label, row.images, round(row.top1, 3), round(row.top5, 3)] for row in answers.by_class()],
        "pairs": pairs[:MAX_PAIRS],
    }

    def described(row: int) -> list:
        label = int(answers.labels[row])
        answer = int(answers.choices[row, 0])
        plain = [one_line(answers.names[row]), label, answer, round(100 * float(answers.confidence[row]), 1)]
        if not answers.right_labels:
            return plain
        right = answers.right_labels.get(row, {})
        return [*plain, [number_of[name] if right[name] is None else right[name] for name in right]]

    wanted = _by_priority(answers, mistakes, pairs)
    room = PAGE_BYTES - len(_as_json(data))
    listed = dict(_within(min(room, LIST_BYTES), ((row, described(row)) for row in wanted)))
    room -= len(_as_json(list(listed.values())))
    images = StoredImages(Store(answers.store), "val", answers.size)
    drawn = ((row, _picture(images, int(answers.indices[row]))) for row in islice(listed, MAX_PICTURES))
    pictures = dict(_within(room, drawn))
    shown = [row for row in mistakes if row in listed]
    data["mistakes"] = [listed[row] for row in shown]
    data["pictures"] = {place: pictures[row] for place, row in enumerate(shown) if row in pictures}

    template = Path(__file__).with_name("mistakes_page.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).render(
        title=one_line(title),
        description=one_line(description),
        figures=[(one_line(name), value) for name, value in figures],
        mistakes=len(mistakes),
        listed=len(listed),
        pictures=len(pictures),
        pairs_left_out=max(len(pairs) - MAX_PAIRS, 0),
        multi_label=bool(answers.right_labels),
        data=_as_json(data),
        version=__version__,
    )
    write_result(path, f"{PAGE_START}\n{page}")


def _short_title(answers: Answers, name: str) -> str:
    """Return the first of a class's synonyms, or "" if it has no title."""
    return answers.titles.get(name, "").partition(", ")[0][:_TITLE_LENGTH]


def _by_priority(answers: Answers, mistakes: list[int], pairs: list[tuple[int, int, int]]) -> list[int]:
    """Order `mistakes` so that any class or common pair that the reader picks has something to show."""
    labels = answers.labels.tolist()
    first = answers.choices[:, 0].tolist()
    of_pair: dict[tuple[int, int], list[int]] = {pair[:2]: [] for pair in pairs[:PAIRS_WITH_PICTURES]}
    of_class: dict[int, int] = {}
    for row in mistakes:
        of_class.setdefault(labels[row], row)
        of_pair.get((labels[row], first[row]), []).append(row)
    # The store's label is not the last word where a file gives several.
    still_wrong = (row for row in mistakes if not answers.accepted(row)[0])
    leading = chain(mistakes[:FIRST_PICTURES], islice(still_wrong, FIRST_PICTURES))
    for_pairs = (row for rows in of_pair.values() for row in rows[:PICTURES_A_PAIR])
    for_classes = (of_class[row.label] for row in answers.by_class() if row.label in of_class)
    return list(dict.fromkeys(chain(leading, for_pairs, for_classes, mistakes)))


def _within(room: int, items: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Yield the first of `items`, for as long as their values fit into `room` bytes."""
    for row, value in items:
        if (room := room - len(_as_json(value)) - 1) < 0:
            return
        yield row, value


def _as_json(value: Any) -> Markup:
    """The result is ASCII, and has no character that could end the script around it."""
    return htmlsafe_json_dumps(value, separators=(",", ":"))


def _picture(images: StoredImages, index: int) -> str:
    """Return the whole image, small, as WebP in base64. A crop could hide the thing that its label names."""
    images.check(np.array([index]))
    records = images.column.index.take([index])
    crops = np.zeros(1, CROP)
    crops["height"], crops["width"] = sides = int(records["height"][0]), int(records["width"][0])
    height, width = (max(round(side * min(PICTURE_SIDE / max(sides), 1)), 1) for side in sides)
    rows = np.empty((1, height, 3 * width), np.uint8)
    if render_crops(images.column.data, records, images.layout, crops, None, rows) >= 0:
        raise images.damaged(index)
    file = io.BytesIO()
    Image.fromarray(rows.reshape(height, width, 3)).save(file, "WEBP", quality=PICTURE_QUALITY, method=2)
    return base64.b64encode(file.getvalue()).decode()
