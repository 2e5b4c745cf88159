"""The files of a run folder, other than its weights and checkpoints."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fastimagenet.errors import UserError, some_of
from fastimagenet.files import write_atomically
from fastimagenet.results.table import Row, format_tsv

FORMAT = 1


class Pin(BaseModel):
    """The stored size that a run reads for a size that its recipe asks for."""

    size: int | str
    checksum: int  # of that size's index, which covers its pixels


class RunInfo(BaseModel):
    """run.json: what makes this run this run, and each start of it."""

    format: int = FORMAT
    recipe: str  # TOML; schedule.toml is a copy for people, who may edit it
    seed: int
    data_fingerprint: str
    sources: dict[str, dict[str, Pin]]  # by split, then by the size asked for
    continued_from: str | None = None
    starts: list[dict[str, Any]] = []  # command, versions and hardware


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.info_path = root / "run.json"
        self.recipe_path = root / "schedule.toml"
        self.table_path = root / "log.tsv"
        self.metrics_path = root / "metrics.jsonl"
        self.weights_path = root / "model.safetensors"
        self.checkpoints_path = root / "checkpoints"

    def read_info(self) -> RunInfo | None:
        """What run this folder holds, or None if a new run may have it."""
        if not self.info_path.exists():
            ours = (self.recipe_path, self.table_path, self.metrics_path, self.weights_path, self.checkpoints_path)
            if taken := [path.name for path in ours if path.exists()]:
                raise UserError(f"{self.root} is not a run folder but has {some_of(taken)}. Choose another --out.")
            return None
        try:
            content = json.loads(self.info_path.read_bytes())
            if content["format"] > FORMAT:
                raise UserError(f"{self.root} has run format {content['format']}, too new. Upgrade fastimagenet.")
            return RunInfo.model_validate(content)
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.info_path} is damaged or not ours. Restore it, or choose another --out.") from None

    def write_info(self, info: RunInfo) -> None:
        write_atomically(self.info_path, json.dumps(info.model_dump(), indent=1) + "\n")
        write_atomically(self.recipe_path, info.recipe)

    def write_table(self, rows: Sequence[Row]) -> None:
        write_atomically(self.table_path, format_tsv(rows))

    def append_metrics(self, record: dict[str, Any]) -> None:
        with self.metrics_path.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        records = []
        for line in self.metrics_path.read_bytes().splitlines() if self.metrics_path.exists() else []:
            try:
                records.append(json.loads(line))
            except ValueError:
                continue  # cut off by a kill, or still being written
        return records

    def rewind(self, rows: Sequence[Row], epoch: int, step: int) -> None:
        """Forget what was logged after the checkpoint at (`epoch`, `step`), which is about to be done again."""
        kept = [record for record in self.read_metrics() if (record["epoch"], record["step"]) <= (epoch, step)]
        write_atomically(self.metrics_path, "".join(json.dumps(record) + "\n" for record in kept))
        self.write_table(rows)
