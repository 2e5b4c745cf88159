"""A sweep's runs, and how each of them stands."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fastimagenet.data.store.format import MANIFEST_NAME
from fastimagenet.data.store.reader import Store
from fastimagenet.distributed.ranks import under_torchrun
from fastimagenet.errors import UserError, some_of
from fastimagenet.launchers import code
from fastimagenet.launchers.cluster import require_unchanged, require_unseen_images
from fastimagenet.launchers.sweep.grid import Grid, Setting, check_settings, naming
from fastimagenet.recipe import Recipe, dump_recipe
from fastimagenet.runs.inputs import Inputs
from fastimagenet.runs.locate import find_store
from fastimagenet.runs.origin import Origin, read_origin, weights_named_in
from fastimagenet.runs.run_folder import RunFolder, has_final_weights, read_divergence
from fastimagenet.storage import is_s3
from fastimagenet.training.data import check_processes
from fastimagenet.utils.files import user_path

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


class SweepInputs:
    def __init__(self, data: str, store: Store, settings: Sequence[Setting]) -> None:
        self._data = data
        self._store = store
        recipes = [setting.recipe for setting in settings]
        names = {name for recipe in recipes for name in weights_named_in(recipe).values()}
        self._origins = {name: read_origin(name) for name in sorted(names)}
        self._files = {dump_recipe(recipe): code.collect(recipe, limited=False) for recipe in recipes}

    def check(self, setting: Setting) -> None:
        if not is_s3(self._data):  # otherwise its catalog is not here yet
            require_unseen_images(setting.recipe, self._store, self._origins_of(setting))

    def check_run(self, run: SweepRun) -> None:
        """A finished run is never started again, so it cannot itself say that its inputs have changed."""
        require_unchanged(str(run.folder), run.setting.recipe, self._store, self._origins_of(run.setting))

    def changed_for(self, setting: Setting) -> str | None:
        """Return what has changed since the sweep began, among the inputs that are too large to copy."""
        names = weights_named_in(setting.recipe).values()
        try:
            changed = [name for name in names if read_origin(name).record.digest != self._origins[name].record.digest]
            changed += [self._data] * (find_store(self._data).fingerprint != self._store.fingerprint)
        except UserError as error:
            return str(error)
        return f"{some_of(changed)} changed during the sweep." if changed else None

    def copy_for(self, setting: Setting, scratch: Path) -> tuple[Path, dict[str, str]]:
        """Write the recipe and the code as the sweep found them. Return the recipe, and the run's environment."""
        scratch.mkdir()
        text = dump_recipe(setting.recipe)
        (recipe := scratch / "schedule.toml").write_text(text, encoding="utf-8")
        if not (folders := code.unpack(self._files[text], setting.recipe, scratch)):
            return recipe, {}
        search_path = os.pathsep.join(filter(None, [*folders, os.curdir, os.environ.get("PYTHONPATH")]))
        return recipe, {"PYTHONPATH": search_path, "PYTHONSAFEPATH": "1"}

    def _origins_of(self, setting: Setting) -> dict[str, Origin]:
        return {role: self._origins[name] for role, name in weights_named_in(setting.recipe).items()}


class Plan:
    """Making one checks the whole grid, and writes nothing."""

    def __init__(self, data: str, grid: Grid, out: str, processes: int, rescale: bool) -> None:
        """Each run has that many `processes`."""
        if is_s3(out):
            raise UserError(f"A sweep cannot write to {out}. Give a local folder as --out, and copy it afterwards.")
        if under_torchrun():
            raise UserError("A sweep starts its own processes. Run it without torchrun, and with --gpus-per-run.")
        self.data = data
        self.out = user_path(out)
        settings = grid.settings()
        store = find_store(data)
        self.runs = place_runs(self.out, settings, grid.seeds, store.fingerprint, processes if rescale else None)
        check_settings(data, store, settings)
        if not rescale:
            check_processes([setting.recipe for setting in settings], processes)
        self.inputs = SweepInputs(data, store, settings)
        for run in self.runs:
            self.inputs.check_run(run)
        for setting in {id(run.setting): run.setting for run in self.runs if run.state == "new"}.values():
            with naming(setting):
                self.inputs.check(setting)

    def remaining(self) -> list[SweepRun]:
        return [run for run in self.runs if run.state in ("new", "unfinished")]


def describe_outcome(run: SweepRun, log: Path, failure: str | None) -> str:
    """`failure` says how the run's process ended, unless it was stopped on request."""
    if run.state == "finished" and (rows := RunFolder(run.folder).read_table()):
        info = RunFolder(run.folder).read_info()
        which = " on held-out images" * bool(run.setting.recipe.holdout)
        if info and info.left_out:
            which += f", leaving out {info.left_out:,} images that the weights that it read had trained on"
        return f"finished with {rows[-1].top1:.2f}% top-1{which}."
    if diverged := read_divergence(run.folder):
        return f"{diverged}."
    if failure is None:
        return "stopped."
    if not log.exists():
        return f"{failure}."
    return "\n    ".join([f"{failure}. {log} ends:", *log.read_text(errors="replace").strip().splitlines()[-3:]])
