"""Labels that hold several classes. What separates them is decided once, from all the labels of a set."""

import ast
import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice, zip_longest
from typing import NamedTuple

from fastimagenet.data.sources.names import whole_number
from fastimagenet.errors import UserError
from fastimagenet.utils.class_lists import composed, is_class_name

Label = str | tuple[str, ...]  # one class or a cell's text, or else a list of classes

NO_SEPARATOR = "none"
TO_READ_TAGS = "If an image can have several classes or none, give --multi-label."
_MARKS = {
    **dict.fromkeys(("1", "true", "yes", "x"), True),
    **dict.fromkeys(("0", "-1", "false", "no", ""), False),
}
_VECTOR_ITEMS = {"1", "0", "-1", "true", "false"}
_SEPARATORS = "|;\n,"  # only the comma is usual within a name
_RARE_SEPARATORS = re.compile("[/+&:\t\u3001\uff0c\uff1b]")
_MISSING = ("nan", "NaN", "NA", "<NA>", "N/A", "n/a", "#N/A", "None", "null", "NULL", "-")
_NOT_A_POSITION = re.compile(r"-\d+|-?\d*\.\d+")
_QUOTED = r"""(?:'(?:[^'\\\n]|\\[\\'"nrtxuU])*'|"(?:[^"\\\n]|\\[\\'"nrtxuU])*")"""
_QUOTED_ITEMS = re.compile(rf"(?:{_QUOTED}[,\s]*)+")  # numpy prints no commas
_NUMPY_SCALAR = re.compile(r"\bnp\.\w+\(([^()]*)\)")  # as NumPy 2 prints one within a list
_RANGE = re.compile(r"\(\d+, ?\d+\)")  # of ages, say
_TIGHT_COMMA = re.compile(r"[^\W_],[^\W_]")  # in a name, a space or an underscore follows it
_CELLS_TO_COMPARE = 1000
_MOST_WORDS = 30

log = logging.getLogger(__name__)


class TagOptions(NamedTuple):
    multi_label: bool = False
    separator: str | None = None  # as it was given: a character, "space" or "none"


ONE_LABEL = TagOptions()


def classes_in(label: Label) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label


def refuse_tags(labels: Iterable[Label], options: TagOptions, location: str) -> None:
    """Stop if the labels of what is to be a single-label store seem to hold several classes each."""
    if options.separator == NO_SEPARATOR:
        return
    images_of = Counter(label for label in labels if isinstance(label, str))
    cells = list(images_of)
    marked = next(filter(_looks_like_several, cells), None)
    if cell := marked or _joined_by_commas(cells) or _built_of_others(cells) or _mixed_from_few_words(images_of):
        raise several_classes(cell, location)


def _looks_like_several(cell: str) -> bool:
    if _RANGE.fullmatch(cell):
        return False
    if (items := _items_of(cell)) is not None:
        return len(items) != 1 or cell.endswith(",)")
    return "|" in cell or ";" in cell or bool(_TIGHT_COMMA.search(cell))


def several_classes(cell: str, location: str) -> UserError:
    return UserError(
        f"{location} has labels such as {cell[:80]!r}, which may be a list of classes. {TO_READ_TAGS} "
        "If each label is the name of one class, give --label-separator none."
    )


def read_tags(
    labels: Iterable[Label], options: TagOptions, location: str, *, rows_repeat: bool = False
) -> dict[Label, tuple[str, ...]]:
    """Return the sorted classes that each of a set's labels stands for."""
    lists = {label: label if isinstance(label, tuple) else _items_of(label) for label in dict.fromkeys(labels)}
    cells = [label for label, items in lists.items() if items is None and isinstance(label, str)]
    for cell in cells:
        if cell in _MISSING:
            raise UserError(
                f"{location} has the label {cell!r}, which may stand for a missing one. Leave the cell empty for an "
                f"image of no class, or write ['{cell}'] for a class of that name."
            )
        if cell.startswith("[") and options.separator != NO_SEPARATOR:
            raise UserError(f"{location} has {cell[:80]!r}, which is not a list of classes. Write it as ['a', 'b'].")
    separator = options.separator or _find_separator(cells, location, rows_repeat or any(lists.values()))
    named = {
        label: [_class_name(item, location) for item in (_split(str(label), separator) if items is None else items)]
        for label, items in lists.items()
    }
    if _are_vectors([items for items in named.values() if items], location):
        named = {
            label: [str(position) for position, item in enumerate(items) if _MARKS[item.lower()]]
            for label, items in named.items()
        }
    if odd := next((name for items in named.values() for name in items if _NOT_A_POSITION.fullmatch(name)), None):
        raise UserError(
            f"{location} has the label {odd}. Give the names of an image's classes, their numbers from 0, or a 0 or 1 "
            "for each class."
        )
    return {label: tuple(sorted(set(items))) for label, items in named.items()}


def label_from(value: object) -> Label:
    """Return a value of JSON or parquet as a label."""
    if isinstance(value, list):
        return tuple(item if isinstance(item, str) else json.dumps(item, default=str) for item in value)
    return "" if value is None else str(value).strip()


def columns_named(asked: str | None, headings: Sequence[str]) -> list[str]:
    """Return the headings in `--label-column cat,dog`, or none if that names one column."""
    return _split(asked, ",") if asked and "," in asked and asked not in headings else []


class ClassColumns:
    """Reads rows that have a mark for each class. It raises a ValueError that says what is wrong with a row."""

    def __init__(self) -> None:
        self._ways_to_say_no: set[str] = set()

    def classes_in(self, row: Mapping[str, str]) -> tuple[str, ...]:
        classes = []
        for heading, cell in row.items():
            word = cell if cell in _MARKS else whole_number(cell).lower()
            if word not in _MARKS:
                raise ValueError(f"has {cell[:30]!r} under {heading}, where a column for a class has 0 or 1")
            if _MARKS[word]:
                classes.append(heading)
            else:
                self._ways_to_say_no.add(word)
        if self._ways_to_say_no >= {"0", "-1"}:
            raise ValueError("makes both 0 and -1 occur among the marks, so one of them may mean uncertain")
        return tuple(classes)


def is_mark(cell: str) -> bool:
    return whole_number(cell).lower() in _MARKS


def _items_of(cell: str) -> Sequence[str] | None:
    """Return the items of a list as JSON, Python or numpy prints it, or None if `cell` is no such list."""
    if cell == "set()":
        return ()
    if cell[:1] + cell[-1:] not in ("[]", "()", "{}"):
        return None
    try:
        if isinstance(value := json.loads(cell), list):
            return label_from(value)
    except (ValueError, RecursionError):
        pass
    inner = _NUMPY_SCALAR.sub(r"\1", cell[1:-1]).strip()
    if _QUOTED_ITEMS.fullmatch(inner):
        try:
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, inner)]
        except (ValueError, SyntaxError):
            return None
    if re.search(r"""["'()\[\]{}|;]|\.\.\.""", inner):
        return None
    if "," in inner:
        return _split(inner, ",")
    if inner and cell[0] == "(":  # a tuple has a comma
        return None
    words = [word.removesuffix(".") for word in inner.split()]  # numpy prints 1.0 as 1.
    is_clear = len(words) < 2 or all(word.isdecimal() or is_mark(word) for word in words)
    return words if is_clear else None


def _split(cell: str, separator: str) -> list[str]:
    parts = [cell] if separator == NO_SEPARATOR else cell.split(None if separator in ("space", " ") else separator)
    return [part for part in map(str.strip, parts) if part]


def _class_name(item: str, location: str) -> str:
    if not is_class_name(name := item.strip()) or name[0] + name[-1] in ("[]", "{}") or name == "null":
        raise UserError(f"{location} has {item[:80]!r} among an image's classes. Give each as a name or a number.")
    return composed(whole_number(name))


def _find_separator(cells: list[str], location: str, has_several: bool) -> str:
    """`has_several` says that images get several classes in another way, so that the cells need not hold them."""
    present = {mark: cell for mark in _SEPARATORS if (cell := next((each for each in cells if mark in each), None))}
    spaced = next((cell for cell in cells if len(cell.split()) > 1), None)
    rare = next(filter(_RARE_SEPARATORS.search, cells), None)
    if present:
        separator, example = next(iter(present.items()))
        is_clear = len(present) == 1
        if separator == ",":
            is_clear = not has_several and bool(_joined_by_commas(cells) or not any(", " in cell for cell in cells))
        elif not is_clear:
            example = next((cell for cell in cells if sum(mark in cell for mark in present) > 1), example)
    elif spaced and (not has_several or _built_of_others(cells)):
        separator = "space"
        example = spaced
        is_clear = not (has_several or rare) and _words_are_free(cells)
    elif rare and not has_several:
        separator = _RARE_SEPARATORS.findall(rare)[0]
        example = rare
        is_clear = False
    else:
        return NO_SEPARATOR
    if not is_clear:
        also = "".join(f" Others have {mark!r}." for mark in list(present)[1:2] if mark not in example)
        raise UserError(
            f"{location} has labels such as {example[:80]!r}, and it is not clear what separates their classes.{also} "
            f"Say so, as with --label-separator {separator!r}, or give --label-separator none if each is one class."
        )
    log.info("The classes in a label are separated by %r; --label-separator changes that.", separator)
    return separator


def _joined_by_commas(cells: list[str]) -> str | None:
    """Return an example, if most parts between commas recur. Those of names, as in `tench, Tinca tinca`, seldom do."""
    parts = {cell: set(_split(cell, ",")) for cell in cells}
    cells_with = Counter(part for each in parts.values() for part in each)
    joined = [cell for cell, each in parts.items() if len(each) > 1]
    recur = [cells_with[part] > 1 or part.isdecimal() for cell in joined for part in parts[cell]]
    return joined[0] if 2 * sum(recur) > len(recur) else None


def _built_of_others(cells: list[str]) -> str | None:
    """Return an example, if most labels of several words are built from other labels. `red car` is not."""
    words_of = {cell: _words_in(cell) for cell in cells}
    known = set(map(frozenset, words_of.values()))

    def is_built(cell: str) -> bool:
        words = frozenset(words_of[cell])
        if _RARE_SEPARATORS.search(cell):  # 3+4 is a grade, and a path is not built of the folder above it
            return all(word in words_of for word in words)
        if all(word.isdecimal() or frozenset([word]) in known for word in words):
            return True
        return 2 < len(words) <= _MOST_WORDS and any(words - {word} in known for word in words)

    joined = list(islice((cell for cell in cells if len(words_of[cell]) > 1), _CELLS_TO_COMPARE))
    built = list(filter(is_built, joined))
    return built[0] if 2 * len(built) > len(joined) else None


def _mixed_from_few_words(images_of: Counter[str]) -> str | None:
    """Return an example, if most images have a label of their own, and there are far fewer words than labels."""
    words = {word for cell in images_of for word in _words_in(cell)}
    return max(images_of, key=len) if len(images_of) > max(2 * len(words), images_of.total() / 2) else None


def _words_in(cell: str) -> list[str]:
    return _RARE_SEPARATORS.sub(" ", cell).split()


def _words_are_free(cells: list[str]) -> bool:
    """Return whether no word is always followed by the same one, as `dining` is by `table`."""
    followers = defaultdict(set)
    for words in map(str.split, cells):
        for word, following in zip_longest(words, words[1:]):
            followers[word].add(following)
    return all(word.isdecimal() or len(after) > 1 or None in after for word, after in followers.items())


def _are_vectors(lists: Collection[list[str]], location: str) -> bool:
    """Return whether the lists have a 0 or 1 for each class, and not the numbers of their image's classes."""
    items = {item.lower() for each in lists for item in each}
    lengths = set(map(len, lists))
    repeats = [len(set(each)) < len(each) for each in lists]
    if items <= _VECTOR_ITEMS:
        if max(lengths, default=0) < 2 or (len(lengths) > 1 and not any(repeats)):
            return False
        if len(lengths) == 1 and not items >= {"0", "-1"}:
            return any(repeats) or len(set(map(tuple, lists))) > 1
    elif len(lengths) > 1 or len(lists) < 2 or not all(repeats):
        return False
    raise UserError(
        f"{location} has lists of marks that differ in length, or that have other marks than 0 and 1. Give each image "
        "a 0 or 1 for every class, or else its classes, each once."
    )
