"""An entry for DAWNBench's ImageNet training task: a JSON file and a TSV with the same stem."""

import datetime
import json
import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastimagenet.errors import UserError
from fastimagenet.reports.result import Result
from fastimagenet.runs.metrics import TSV_HEADER, Target
from fastimagenet.utils.files import slug, write_atomically

DAWNBENCH_TARGET = Target("top5", 93.0)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Details:
    """The entry's fields from the command line. A run folder supplies a missing model, hardware or framework."""

    author: str | None = None
    email: str | None = None
    model: str | None = None
    hardware: str | None = None
    framework: str | None = None
    code_url: str | None = None
    date: datetime.date | None = None
    misc: list[str] = field(default_factory=list)  # KEY=VALUE


def entry_files(result: Result, details: Details, folder: Path, force: bool) -> dict[Path, str]:
    """Check the entry, and return the text of its two files by path. Nothing is written."""
    if result.held_out:
        raise UserError(
            f"{result.source} was scored on held-out training images, and an entry needs the validation split. "
            "Train its recipe again without holdout."
        )
    if result.left_out:
        raise UserError(
            f"{result.source} was scored without {result.left_out:,} images that the weights that it read had trained "
            "on, and an entry needs the whole validation split. Train it again without those weights."
        )
    if not result.rows:
        raise UserError(f"{result.source} has no validated epoch yet, and an entry needs one. Wait for the run.")
    if any(row.top1 is None or row.top5 is None for row in result.rows):
        raise UserError(f"An ImageNet entry needs top-1 and top-5, and {result.source} lacks one. Give a full table.")
    if result.untimed:
        raise UserError(f"An entry needs the hours of each epoch, and {result.source} has none. Give a full table.")
    description = _describe(result, details)
    parts = {key: slug(description[key].lower()) for key in ("author", "model", "hardware", "framework")}
    if empty := [key for key, part in parts.items() if not part]:
        raise UserError(f"--{empty[0]} has no letter or digit, and the files are named after it. Give it some.")
    name = "_".join(parts.values())
    # DAWNBench accepts these four columns and no other. Rounding could carry a score over its threshold.
    table = [TSV_HEADER, *("\t".join(map(repr, row)) for row in result.rows)]
    files = {
        folder / f"{name}.json": json.dumps(description, indent=4, default=str) + "\n",
        folder / f"{name}.tsv": "\n".join(table) + "\n",
    }
    for path, text in files.items():
        if not force and path.exists() and path.read_bytes() != text.encode():
            raise UserError(f"{path} exists and differs. Choose another folder, or pass --force to replace it.")
    if not result.first_to_reach(DAWNBENCH_TARGET):
        log.warning("%s has not reached %s, so DAWNBench would not rank it.", result.label, DAWNBENCH_TARGET)
    return files


def write_entry(files: dict[Path, str]) -> None:
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text)


def _describe(result: Result, details: Details) -> dict[str, Any]:
    setup = result.setup
    required = {
        "author": details.author,
        "email": details.email,
        "framework": details.framework or ("PyTorch" if setup else None),
        "model": details.model or (setup.arch if setup else None),
        "hardware": details.hardware or (setup.hardware if setup else None),
    }
    if missing := [f"--{option}" for option, value in required.items() if not value]:
        raise UserError(f"A DAWNBench entry needs more than {result.source} says. Add {', '.join(missing)}.")
    if not re.fullmatch(r"[^@\s]+@[^@\s]+", details.email or ""):
        raise UserError(f"{details.email!r} is not an email address. Write --email as name@example.org.")
    description = {
        "version": "v1.0",
        "author": required["author"],
        "authorEmail": required["email"],
        "framework": required["framework"],
        "codeURL": details.code_url,
        "model": required["model"],
        "hardware": required["hardware"],
        "costPerHour": result.cost_per_hour,
        "timestamp": (details.date or datetime.date.today()).isoformat(),
        "misc": _misc(result, details.misc) or None,
    }
    return {key: value for key, value in description.items() if value is not None}


def _misc(result: Result, pairs: list[str]) -> dict[str, Any]:
    # An entry is for publishing, so the command and the host's name stay out of it.
    misc: dict[str, Any] = {"versions": result.setup.versions, "recipe": result.setup.recipe} if result.setup else {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key.strip() and equals):
            raise UserError(f"{pair!r} is not a note for --misc. Write it as KEY=VALUE.")
        misc[key.strip()] = value
    return misc | ({"flipAveraged": True} if result.flip_averaged else {})
