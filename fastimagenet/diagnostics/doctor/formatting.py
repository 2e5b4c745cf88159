"""A diagnosis as text and as JSON."""

import textwrap
from dataclasses import asdict
from typing import Any

from fastimagenet.diagnostics.doctor.examine import Diagnosis
from fastimagenet.diagnostics.doctor.speeds import Speeds
from fastimagenet.diagnostics.doctor.verdicts import shape_of
from fastimagenet.utils.console import format_duration

_COLUMNS = {
    "disk_cold": "disk, cold",
    "disk_warm": "disk, warm",
    "loader": "loader",
    "host": "host",
    "model": "model",
    "all_reduce": "all-reduce",
    "together": "together",
}
_SPEED_KEYS = ("loader", "host", "model", "all_reduce", "together", "batch_tried", "captured")
_WIDTH = 116


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    prediction = diagnosis.prediction
    parts = ("start", "training", "disk", "validation")
    return {
        "bottleneck": diagnosis.findings[0].bottleneck if diagnosis.findings else None,
        "findings": [finding._asdict() for finding in diagnosis.findings],
        "predicted_seconds": prediction and prediction.total,
        "seconds": prediction and {part: getattr(prediction, part) for part in parts},
        "shapes": [_shape(diagnosis, each) for each in diagnosis.speeds],
        "checks": [check._asdict() for check in diagnosis.checks],
        "ranks": [asdict(machine) for machine in diagnosis.machines],
    }


def check_lines(diagnosis: Diagnosis) -> list[str]:
    return [
        _wrapped(f"{'ok' if check.ok else 'WARNING':<7}  {check.name:<8}  ", check.text) for check in diagnosis.checks
    ]


def speed_grid(diagnosis: Diagnosis) -> tuple[list[str], list[list[str]]]:
    shapes = [_shape(diagnosis, each) for each in diagnosis.speeds]
    measured = [key for key in _COLUMNS if any(shape[key] for shape in shapes)]
    header = ["phases", "size", "source", "batch", *(_COLUMNS[key] for key in measured)]
    rows = [
        [
            ",".join(map(str, shape["phases"])),
            *(str(shape[key]) for key in ("size", "source", "batch")),
            *(f"{shape[key]:,.{int(shape[key] < 10)}f}" if shape[key] else "-" for key in measured),
        ]
        for shape in shapes
    ]
    first = 0 if diagnosis.epochs else 1
    return header[first:], [row[first:] for row in rows]


def conclusion(diagnosis: Diagnosis) -> list[str]:
    lines = [
        f"At {each.phase.size} pixels, the model ran on batches of {each.batch_tried} to save time."
        for each in diagnosis.speeds
        if each.batch_tried
    ]
    prediction = diagnosis.prediction
    if prediction is None:
        hopeless = any(check.name == "device" and not check.ok for check in diagnosis.checks) and not diagnosis.speeds
        return [*lines, "Nothing was timed." if hopeless else "For a verdict and a time, give DATA and --schedule."]
    for finding in diagnosis.findings:
        lines.append(_wrapped("Bottleneck: ", f"{finding.bottleneck}. {finding.evidence}"))
        lines.append(_wrapped("Remedy:     ", finding.remedy))
    if not diagnosis.findings:
        lines.append("No bottleneck: the model sets the pace, as it should.")
    parts = {
        "to start": prediction.start,
        "training": prediction.training,
        "waiting for the disk": prediction.disk,
        "validating": prediction.validation,
    }
    split = ", ".join(f"{format_duration(seconds)} {words}" for words, seconds in parts.items() if seconds >= 0.5)
    return [
        *lines,
        f"Predicted time for {len(diagnosis.epochs)} epochs: {format_duration(prediction.total)} ({split}).",
    ]


def _shape(diagnosis: Diagnosis, speeds: Speeds) -> dict[str, Any]:
    disk = speeds.disk
    return {
        "phases": sorted({each.phase_number for each in diagnosis.epochs if shape_of(each) == shape_of(speeds)}),
        **speeds.phase.model_dump(include={"size", "source", "batch"}),
        **{f"disk_{state}": disk and getattr(disk, state) for state in ("cold", "now", "warm")},
        **{key: getattr(speeds, key) for key in _SPEED_KEYS},
        "loader_by_rank": speeds.loaders,
        "model_by_rank": speeds.models,
        "waiting": speeds.waiting if speeds.together else None,
    }


def _wrapped(head: str, text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=head, subsequent_indent=" " * len(head), break_on_hyphens=False)
