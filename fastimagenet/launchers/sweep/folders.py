"""Which folder each run of a sweep has. A run is known by its recipe and seed, so its name is only for people."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fastimagenet.errors import UserError
from fastimagenet.launchers.sweep.grid import Setting
from fastimagenet.runs.diverged import read_divergence
from fastimagenet.runs.finished import has_final_weights
from fastimagenet.runs.inputs import Inputs
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.schedule import Recipe, dump_recipe
from fastimagenet.store.format import MANIFEST_NAME

MAX_NAME = 100

State = Literal["new", "unfinished", "finished", "diverged"]


@dataclass(frozen=True)
class SweepRun:
    setting: Setting
    seed: int
    folder: Path

    @property
    def state(self) -> State:
        if not RunFolder(self.folder).info_path.exists():
            return "new"
        if has_final_weights(self.folder):
            return "finished"
        return "diverged" if read_divergence(self.folder) else "unfinished"


def place_runs(
    out: Path, settings: Sequence[Setting], seeds: Iterable[int], fingerprint: str, rescaled_to: int | None
) -> list[SweepRun]:
    """Return the runs with seeds outermost, each in the folder that already holds it or else in a free one."""
    if (out / "run.json").exists() or (out / MANIFEST_NAME).exists():
        raise UserError(f"{out} is a run or a store. Give the sweep a folder of its own as --out.")
    known: dict[str, Path] = {}
    taken: set[str] = set()
    for path in sorted(out.glob("*/run.json")):
        try:
            info = RunFolder(path.parent).read_info()
        except UserError as error:
            raise UserError(f"{error} To have the sweep repeat that run, delete its folder.") from None
        assert info
        if info.data_fingerprint != fingerprint:
            raise UserError(f"{path.parent} holds a run on a different data set. Choose another --out.")
        known.setdefault(info.identity(), path.parent)
        taken.add(path.parent.name.lower())  # some file systems ignore case
    runs = []
    for seed in seeds:
        for setting in settings:
            recipe = setting.recipe
            if rescaled_to and rescaled_to != recipe.ranks:  # a run records the recipe that it really follows
                recipe = recipe.rescaled(rescaled_to)
            identity = Inputs(
                recipe=dump_recipe(recipe), seed=seed, data_fingerprint=fingerprint, sources={}
            ).identity()
            folder = known.get(identity) or out / _free_name(setting.label, recipe, seed, taken)
            taken.add(folder.name.lower())
            runs.append(SweepRun(setting, seed, folder))
    return runs


def _free_name(label: Sequence[str], recipe: Recipe, seed: int, taken: set[str]) -> str:
    """Such as `demo_lr-0.1_seed-0`. A digest of the recipe is added to a name that is cut short or taken."""
    stem = "_".join(re.sub(r"[^\w.]+", "-", part, flags=re.ASCII).strip("-.") for part in label)
    digest = hashlib.sha256(dump_recipe(recipe).encode()).hexdigest()
    stems = [stem] * (len(stem) <= MAX_NAME) + [f"{stem[:MAX_NAME]}_{digest[:length]}" for length in (6, 64)]
    return next(name for each in stems if (name := f"{each}_seed-{seed}").lower() not in taken)
