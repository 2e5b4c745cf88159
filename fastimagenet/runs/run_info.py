"""run.json: what a run was made from, and each start of it."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fastimagenet.checksums import HOW_TO_KEEP_AN_EDIT, WrongChecksumError, checked
from fastimagenet.errors import UserError, some_of
from fastimagenet.runs import FORMAT
from fastimagenet.runs.row import Row, best_row
from fastimagenet.schedule import Recipe, dump_recipe, parse_recipe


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

    def identity(self) -> str:
        """Equal for two copies of one run."""
        parts = [dump_recipe(parse_recipe(self.recipe)), self.seed, self.data_fingerprint, self.continued_from]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def run_id(self) -> str:
        """A name that stays the same when the run resumes, and differs when it is repeated from the start."""
        first = self.starts[0]
        return first.get("id") or hashlib.sha256(f"{self.identity()} {first['time']}".encode()).hexdigest()[:16]

    def best_of(self, rows: Sequence[Row]) -> Row | None:
        """The row of best.safetensors. Epochs from another run, or from a version without that file, do not count."""
        first = min((start["epoch"] for start in self.starts if "epoch" in start), default=None)
        return best_row(row for row in rows if first is not None and row.epoch >= first)

    def require_same(self, folder: str, recipe: Recipe, seed: int, data_fingerprint: str | None = None) -> None:
        if changes := parse_recipe(self.recipe, f"{folder}/run.json").differences(recipe):
            other = f"a different recipe ({some_of(changes, 3)})"
        elif data_fingerprint not in (None, self.data_fingerprint):
            other = "a different data set"
        elif self.seed != seed:
            other = f"a different seed ({self.seed}, not {seed})"
        else:
            return
        raise UserError(f"{folder} holds a run with {other}. Repeat its command to resume it, or choose another --out.")


def parse_info(text: bytes, origin: str | Path) -> RunInfo:
    try:
        content = json.loads(text)
        if content["format"] > FORMAT:
            raise UserError(f"{origin} has run format {content['format']}, too new. Upgrade fastimagenet.")
        return RunInfo.model_validate(checked(content))
    except WrongChecksumError as error:
        raise UserError(
            f"{origin} is damaged: {error}. Restore it, or choose another --out. {HOW_TO_KEEP_AN_EDIT}"
        ) from None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{origin} is damaged or not ours. Restore it, or choose another --out.") from None
