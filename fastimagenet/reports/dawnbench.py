"""An entry for DAWNBench's ImageNet training task: a JSON file and a TSV with the same stem."""

import datetime
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastimagenet.errors import UserError
from fastimagenet.reports.report import RunReport
from fastimagenet.runs.metrics import SINGLE_LABEL, TSV_HEADER, Target
from fastimagenet.utils.files import slug, write_result

DAWNBENCH_TARGET = Target("top5", 93.0)
_REQUIRED = ("author", "email", "framework", "model", "hardware")

log = logging.getLogger(__name__)


def write_entry(
    run: RunReport, folder: Path, fields: Mapping[str, str | None], misc: Sequence[str], force: bool
) -> None:
    """`fields` are by option, as the command line gave them. Nothing is written unless the whole entry is sound."""
    if run.held_out:
        raise UserError(
            f"{run.source} was scored on held-out training images, and an entry needs the validation split. "
            "Train its recipe again without holdout."
        )
    if run.left_out:
        raise UserError(
            f"{run.source} was scored without {run.left_out:,} images that the weights that it read had trained "
            "on, and an entry needs the whole validation split. Train it again without those weights."
        )
    if not run.rows:
        raise UserError(f"{run.source} has no validated epoch yet, and an entry needs one. Wait for the run.")
    if run.measures != SINGLE_LABEL:
        raise UserError(f"{run.source} is a multi-label run, and an entry needs top-1 and top-5. Give an ImageNet run.")
    if any(run.score(row, key) is None for row in run.rows for key in ("top1", "top5")):
        raise UserError(f"An ImageNet entry needs top-1 and top-5, and {run.source} lacks one. Give a full table.")
    if run.untimed:
        raise UserError(f"An entry needs the hours of each epoch, and {run.source} has none. Give a full table.")
    description = _describe(run, fields, misc)
    parts = {key: slug(description[key].lower()) for key in ("author", "model", "hardware", "framework")}
    if empty := [key for key, part in parts.items() if not part]:
        raise UserError(f"--{empty[0]} has no letter or digit, and the files are named after it. Give it some.")
    name = "_".join(parts.values())
    # DAWNBench accepts these four columns and no other. Rounding could carry a score over its threshold.
    rows = ((row.epoch, row.hours, run.score(row, "top1"), run.score(row, "top5")) for row in run.rows)
    table = [TSV_HEADER, *("\t".join(map(repr, row)) for row in rows)]
    files = {
        folder / f"{name}.json": json.dumps(description, indent=4, default=str) + "\n",
        folder / f"{name}.tsv": "\n".join(table) + "\n",
    }
    for path, text in files.items():
        if not force and path.exists() and path.read_bytes() != text.encode():
            raise UserError(f"{path} exists and differs. Choose another folder, or pass --force to replace it.")
    if not run.first_to_reach(DAWNBENCH_TARGET):
        log.warning("%s has not reached %s, so DAWNBench would not rank it.", run.label, DAWNBENCH_TARGET)
    for path, text in files.items():
        write_result(path, text)
    log.info("Wrote %s and %s.", *files)


def _describe(run: RunReport, fields: Mapping[str, str | None], pairs: Sequence[str]) -> dict[str, Any]:
    known: dict[str, Any] = {"date": datetime.date.today().isoformat()}
    misc = {}
    if setup := run.setup:
        known |= {"framework": "PyTorch", "model": setup.arch, "hardware": setup.hardware}
        # An entry is for publishing, so the command and the host's name stay out of it.
        misc = {"versions": setup.versions, "recipe": setup.recipe}
    known |= {option: value for option, value in fields.items() if value}
    if missing := [f"--{option}" for option in _REQUIRED if not known.get(option)]:
        raise UserError(f"A DAWNBench entry needs more than {run.source} says. Add {', '.join(missing)}.")
    if not re.fullmatch(r"[^@\s]+@[^@\s]+", known["email"]):
        raise UserError(f"{known['email']!r} is not an email address. Write --email as name@example.org.")
    try:
        date = datetime.date.fromisoformat(known["date"])
    except ValueError:
        raise UserError(f"{known['date']!r} is not a date. Write --date as 2018-09-07.") from None
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not (key.strip() and equals):
            raise UserError(f"{pair!r} is not a note for --misc. Write it as KEY=VALUE.")
        misc[key.strip()] = value
    if run.flip_averaged:
        misc["flipAveraged"] = True
    description = {
        "version": "v1.0",
        "author": known["author"],
        "authorEmail": known["email"],
        "framework": known["framework"],
        "codeURL": known.get("code-url"),
        "model": known["model"],
        "hardware": known["hardware"],
        "costPerHour": run.cost_per_hour,
        "timestamp": date.isoformat(),
        "misc": misc or None,
    }
    return {key: value for key, value in description.items() if value is not None}
