"""run.json: what a run was made from, and each start of it."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from fastimagenet.checksums import HOW_TO_KEEP_AN_EDIT, WrongChecksumError, checked, with_checksum
from fastimagenet.errors import UserError
from fastimagenet.runs import FORMAT
from fastimagenet.runs.inputs import Code, Inputs, ReadWeights, short_digest
from fastimagenet.runs.row import Row, best_row
from fastimagenet.user_code import source_files


class RunInfo(Inputs):
    starts: list[dict[str, Any]] = Field(default_factory=list)  # command, versions and hardware

    def inputs(self) -> Inputs:
        return Inputs.model_validate(self.model_dump(exclude={"starts"}))

    def changes_to(
        self, code: Mapping[str, Code], weights: Mapping[str, ReadWeights], same_process: bool = False
    ) -> Iterator[str]:
        yield from super().changes_to(code, weights, same_process)
        # In an earlier version's run, each start has one digest for all the files of a reference.
        for reference, digests in self.starts[-1].get("code", {}).items() if self.starts else ():
            files = b"".join(path.read_bytes() for _, path in sorted(source_files(reference).items()))
            if files and "files" in digests and digests["files"] != short_digest(files):
                yield f"the files of {reference}"

    def as_json(self) -> str:
        """Format 2 has validation images that an older version would not find again."""
        is_plain = not self.left_out and self.holdout_by == "position"
        return json.dumps(with_checksum({"format": 1 if is_plain else FORMAT, **self.model_dump()}), indent=1) + "\n"

    def run_id(self) -> str:
        """A name that stays the same when the run resumes, and differs when it is repeated from the start."""
        first = self.starts[0]
        return first.get("id") or hashlib.sha256(f"{self.identity()} {first['time']}".encode()).hexdigest()[:16]

    def best_of(self, rows: Sequence[Row]) -> Row | None:
        """The row of best.safetensors. Epochs from another run, or from a version without that file, do not count."""
        first = min((start["epoch"] for start in self.starts if "epoch" in start), default=None)
        return best_row(row for row in rows if first is not None and row.epoch >= first)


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
