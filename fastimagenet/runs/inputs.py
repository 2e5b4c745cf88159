"""The one record of what a run was made from. Resuming, continuing, sweeps and reports all compare it."""

import hashlib
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, Field

from fastimagenet.data.store.format import HoldoutBy
from fastimagenet.errors import UserError, some_of
from fastimagenet.recipe import Recipe, dump_recipe, parse_recipe
from fastimagenet.recipe.continuing import only_lengthens
from fastimagenet.runs import LongerRunError
from fastimagenet.runs.metrics import AnyRow, best_row
from fastimagenet.storage import location_of
from fastimagenet.user_code import source_files

CONTINUED = "continue_from"


class ChosenSize(BaseModel):
    """The stored size that a run reads for a size that its recipe asks for."""

    size: int | str
    checksum: int  # of that size's index, which covers its pixels


class Code(BaseModel):
    """Digests of the user's code for one recipe key. Each is under the words that name it in a message."""

    files: dict[str, str] | None = None  # if it was named as module:function
    parts: dict[str, str] = {}  # the functions, classes and values that it reaches
    loaded_weights: str | None = None
    initial_weights: str | None = None  # all of a network's, if it came as an object

    def changes_to(self, now: "Code", same_process: bool = False) -> list[str]:
        """A module's values may depend on the machine, so another process knows named code by its files."""
        changed = []
        if both_named := self.files is not None and now.files is not None:
            changed = _differences(self.files or {}, now.files or {})
        if same_process or not both_named:
            changed = changed or _differences(self.parts, now.parts)
        return changed + ["the weights that it brings"] * (self.loaded_weights != now.loaded_weights)


def _differences(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    return [name for name in before if after.get(name, before[name]) != before[name]] or sorted(before.keys() ^ after)


class ReadWeights(BaseModel):
    """A weights file that a run read."""

    name: str
    digest: str
    place: tuple[int, int] | None = None  # a checkpoint's epoch and step
    inputs: "Inputs | None" = None  # of the run that wrote it, where that is known


class Inputs(BaseModel):
    recipe: str  # TOML; schedule.toml is a copy for people, who may edit it
    seed: int
    data_fingerprint: str
    sources: dict[str, dict[str, ChosenSize]]  # by split, then by the size asked for
    continued_from: str | None = None
    holdout_by: HoldoutBy = "position"
    scored: str | None = None  # a digest of which images the run validates on
    left_out: int = 0  # validation images that the weights that it read had trained on
    code: dict[str, Code] | None = None  # by `code_name`, such as "objective mine:loss"
    weights: dict[str, ReadWeights] = {}  # by the key or option that names them

    def identity(self) -> str:
        """Equal for two copies of one run."""
        parts = [dump_recipe(parse_recipe(self.recipe)), self.seed, self.data_fingerprint, self.continued_from]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def require_same(self, folder: str, recipe: Recipe, seed: int | None, data_fingerprint: str | None = None) -> None:
        """Compare what a command says. Without a `seed`, a run has that of the checkpoint that it continues, or 0."""
        if seed is None:
            seed = self.seed if self.continued_from else 0
        stored = parse_recipe(self.recipe, f"{folder}/run.json")
        same_data = data_fingerprint in (None, self.data_fingerprint)
        if same_data and only_lengthens(stored, recipe) and location_of(folder).exists("checkpoints"):
            location = location_of(folder)
            stem = location.absolute if location.address.endswith(".") else location.address
            words = [f"--out={stem}-{recipe.epochs}-epochs", f"--continue-from={location.address}"]
            raise LongerRunError(
                f"{folder} holds a run with a different recipe, of {stored.epochs} epochs and not {recipe.epochs}. "
                "Repeat its command to resume it. To go on from its newest checkpoint as a new run, "
                f"{LongerRunError.ADD}{shlex.join(words)}"
            )
        if changes := stored.differences(recipe):
            other = f"a different recipe ({some_of(changes, 12)})"
        elif not same_data:
            other = "a different data set"
        elif self.seed != seed:
            other = f"a different seed ({self.seed}, not {seed})"
        else:
            return
        raise UserError(f"{folder} holds a run with {other}. Repeat its command to resume it, or choose another --out.")

    def changes_to(
        self, code: Mapping[str, Code], weights: Mapping[str, ReadWeights], same_process: bool = False
    ) -> Iterator[str]:
        """Yield, in words, what has another content now. What only one side knows of is not compared."""
        for role, now in weights.items():
            if role in self.weights and self.weights[role].digest != now.digest:
                yield f"{now.name} ({role})"
        for name, before in (self.code or {}).items():
            if name in code and (parts := before.changes_to(code[name], same_process)):
                yield f"{some_of(parts, 3)} ({name})"


class RunInfo(Inputs):
    """run.json: the inputs, and each start's command, versions and hardware."""

    on_imagenet: bool = False  # the store has all of its classes and images, and its own validation set
    starts: list[dict[str, Any]] = []
    earlier_code: dict[str, dict[str, Any]] | None = Field(default=None, exclude=True)  # `upgrade` sets it

    def inputs(self) -> Inputs:
        return Inputs.model_validate(self.model_dump(exclude={"starts"}))

    def changes_to(
        self, code: Mapping[str, Code], weights: Mapping[str, ReadWeights], same_process: bool = False
    ) -> Iterator[str]:
        yield from super().changes_to(code, weights, same_process)
        if self.code is None:  # then there is at most one digest for all the files of a reference
            for reference, digests in (self.earlier_code or {}).items():
                files = b"".join(path.read_bytes() for _, path in sorted(source_files(reference).items()))
                if files and "files" in digests and digests["files"] != short_digest(files):
                    yield f"the files of {reference}"

    def run_id(self) -> str:
        """A name that stays the same when the run resumes, and differs when it is repeated from the start."""
        first = self.starts[0]
        return first.get("id") or hashlib.sha256(f"{self.identity()} {first['time']}".encode()).hexdigest()[:16]

    def best_of(self, rows: Sequence[AnyRow]) -> AnyRow | None:
        """The row of best.safetensors. Epochs from another run, or from a version without that file, do not count."""
        first = min((start["epoch"] for start in self.starts if "epoch" in start), default=None)
        return best_row(row for row in rows if first is not None and row.epoch >= first)


def code_name(key: str, reference: str) -> str:
    return f"{'network' if key == 'arch' else key} {reference}"


def short_digest(content: Any) -> str:
    """Return a digest of bytes, or of what JSON can hold."""
    data = content if isinstance(content, bytes | memoryview) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:16]
