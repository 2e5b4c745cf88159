"""A sweep's runs, and how each of them stands."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from fastimagenet.data.store.format import MANIFEST_NAME
from fastimagenet.distributed.ranks import under_torchrun
from fastimagenet.errors import UserError, some_of
from fastimagenet.launchers.checks import require_batches_to_share, require_unchanged, require_unseen_images
from fastimagenet.launchers.job import Job
from fastimagenet.launchers.sweep.grid import Grid, GridPoint, check_point, naming
from fastimagenet.recipe import Recipe, dump_recipe
from fastimagenet.reports.report import PLANNED_NAME
from fastimagenet.runs.continuing import Parent, find_parent, recipe_from
from fastimagenet.runs.inputs import CONTINUED, Inputs, RunInfo
from fastimagenet.runs.locate import find_store
from fastimagenet.runs.origin import Origin, is_there, read_origin, weights_named_in
from fastimagenet.runs.run_folder import INFO_NAME, RunFolder, has_final_weights, read_divergence
from fastimagenet.storage import location_of
from fastimagenet.utils.files import user_path, write_result

MAX_NAME = 100
STOPPED = "Stopped on request. The same command continues the sweep."
State = Literal["new", "unfinished", "finished", "diverged"]


@dataclass(frozen=True, eq=False)
class SweepRun:
    point: GridPoint
    seed: int
    folder: Path
    inputs: Inputs  # as far as they are known before it starts

    @property
    def state(self) -> State:
        if not RunFolder(self.folder).info_path.exists():
            return "new"
        if has_final_weights(self.folder):
            return "finished"
        return "diverged" if read_divergence(self.folder) else "unfinished"

    def make_folder(self) -> None:
        """With its recipe, so that `report` knows the setting of a run that fails before it records anything."""
        if self.state == "new":
            planned = self.inputs.model_dump(include={"recipe", "data_fingerprint", "continued_from"})
            write_result(self.folder / PLANNED_NAME, json.dumps(planned))

    def outcome(self, log_name: str, failure: str | None) -> str:
        """`failure` says how the run's process ended, unless it was stopped on request."""
        if self.state == "finished" and (rows := RunFolder(self.folder).read_table()):
            info = RunFolder(self.folder).read_info()
            which = " on held-out images" * bool(self.point.recipe.holdout)
            if info and info.left_out:
                which += f", leaving out {info.left_out:,} images that the weights that it read had trained on"
            return f"finished with {rows[-1].main:.2f}% {rows[-1].measures.main.name}{which}."
        if diverged := read_divergence(self.folder):
            return f"{diverged}."
        if failure is None:
            return "stopped."
        log = self.folder / log_name
        if not log.exists():
            return f"{failure}."
        return "\n    ".join([f"{failure}. {log} ends:", *log.read_text(errors="replace").strip().splitlines()[-3:]])


class Sweep:
    """Making one checks the whole grid, reads its inputs once, and writes nothing."""

    def __init__(self, grid: Grid, job: Job, out: str, processes: int) -> None:
        """`job` has what all runs share, and each has that many `processes`."""
        if location_of(out).remote:
            raise UserError(f"A sweep cannot write to {out}. Give a local folder as --out, and copy it afterwards.")
        if under_torchrun():
            raise UserError("A sweep starts its own processes. Run it without torchrun, and with --gpus-per-run.")
        self.out = user_path(out)
        points = grid.points()
        begun = (info for _, info in _runs_in(self.out)) if job.options.continue_from else ()
        parent = find_parent(job.options, begun)
        self._parent = parent.address if parent else None
        self._parent_is_there = bool(parent and is_there(parent.address))  # runs that have begun do without it
        self.job = job.with_options(continue_from=self._parent)
        seeds = grid.seeds
        if parent:
            points = [_point_from(parent, point, job) for point in points]
            if grid.from_parents_seed and parent.record and (theirs := parent.record.inputs):
                seeds = range(theirs.seed, theirs.seed + len(seeds))
        self.points = points
        recipes = [point.recipe for point in points]
        self._store = store = find_store(job.data)
        rescaled_to = processes if job.options.rescale else None
        self.runs = place_runs(self.out, points, seeds, store.fingerprint, rescaled_to, self._parent)
        for point in points:
            with naming(point.words):
                check_point(point, job.data, store, bool(parent))
        require_batches_to_share(job, recipes, processes)
        names = {name for point in points for name in self._weights_of(point).values()}
        self._origins = {name: read_origin(name) for name in sorted(names)}
        for run in self.runs:  # one that has finished is never started again, and so cannot say this itself
            require_unchanged(str(run.folder), run.point.recipe, store, self._origins_of(run.point))
        if not location_of(job.data).remote:  # otherwise its catalog is not here yet
            for point in dict.fromkeys(run.point for run in self.runs if run.state == "new"):
                with naming(point.words):
                    require_unseen_images(point.recipe, store, self._origins_of(point))

    def remaining(self) -> list[SweepRun]:
        return [run for run in self.runs if run.state in ("new", "unfinished")]

    def job_of(self, run: SweepRun) -> Job:
        return self.job.but(run=str(run.folder), seed=run.seed)

    def require_same_inputs(self, point: GridPoint) -> None:
        """The weights and the store are too large to copy, so a run starts only if they are as the sweep found them."""
        records = (each.record for each in self._origins_of(point).values())
        changed = [each.name for each in records if read_origin(each.name).record.digest != each.digest]
        if find_store(self.job.data).fingerprint != self._store.fingerprint:
            changed.append(self.job.data)
        if changed:
            raise UserError(f"{some_of(changed)} changed during the sweep.")

    def _origins_of(self, point: GridPoint) -> dict[str, Origin]:
        return {role: self._origins[name] for role, name in self._weights_of(point).items()}

    def _weights_of(self, point: GridPoint) -> dict[str, str]:
        named = weights_named_in(point.recipe, continues=bool(self._parent))
        return named | {CONTINUED: self._parent} if self._parent and self._parent_is_there else named


def _point_from(parent: Parent, point: GridPoint, job: Job) -> GridPoint:
    label = point.label
    if parent.record and parent.record.place:
        label = [*label, f"from={parent.record.place[0]}"]
    if job.options.cool_down:
        label = [*label, f"cool-down={job.options.cool_down}"]
    with naming(point.words):
        return replace(point, recipe=recipe_from(parent, point.recipe, job.options), label=label)


def _runs_in(out: Path) -> Iterator[tuple[Path, RunInfo]]:
    for path in sorted(out.glob("*/run.json")):
        try:
            info = RunFolder(path.parent).read_info()
        except UserError as error:
            raise UserError(f"{error} To have the sweep repeat that run, delete its folder.") from None
        assert info
        yield path.parent, info


def place_runs(
    out: Path,
    points: Sequence[GridPoint],
    seeds: Iterable[int],
    fingerprint: str,
    rescaled_to: int | None,
    parent: str | None = None,
) -> list[SweepRun]:
    """Return the runs with seeds outermost, each in the folder that already holds it or else in a free one."""
    if (out / INFO_NAME).exists() or (out / MANIFEST_NAME).exists():
        raise UserError(f"{out} is a run or a store. Give the sweep a folder of its own as --out.")
    known: dict[str, Path] = {}
    taken: set[str] = set()
    for folder, info in _runs_in(out):
        if info.data_fingerprint != fingerprint:
            raise UserError(f"{folder} holds a run on a different data set. Choose another --out.")
        known.setdefault(info.identity(), folder)
        taken.add(folder.name.lower())  # some file systems ignore case
    runs = []
    for seed in seeds:
        for point in points:
            recipe = point.recipe
            if rescaled_to and rescaled_to != recipe.ranks:  # a run records the recipe that it really follows
                recipe = recipe.rescaled(rescaled_to)
            inputs = Inputs(
                recipe=dump_recipe(recipe), seed=seed, data_fingerprint=fingerprint, sources={}, continued_from=parent
            )
            folder = known.get(inputs.identity()) or out / _free_name(point.label, recipe, parent, seed, taken)
            taken.add(folder.name.lower())
            runs.append(SweepRun(point, seed, folder, inputs))
    return runs


def _free_name(label: Sequence[str], recipe: Recipe, parent: str | None, seed: int, taken: set[str]) -> str:
    """Such as `demo_lr-0.1_seed-0`. A digest of the recipe is added to a name that is cut short or taken."""
    stem = "_".join(re.sub(r"[^\w.]+", "-", part, flags=re.ASCII).strip("-.") for part in label)
    digest = hashlib.sha256(os.fsencode(parent or "") + dump_recipe(recipe).encode()).hexdigest()
    stems = [stem] * (len(stem) <= MAX_NAME) + [f"{stem[:MAX_NAME]}_{digest[:length]}" for length in (6, 64)]
    return next(name for each in stems if (name := f"{each}_seed-{seed}").lower() not in taken)
