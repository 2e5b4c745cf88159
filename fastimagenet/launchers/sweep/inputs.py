"""A sweep's inputs, which it reads once. All the runs in its folder have to be made from the same."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from fastimagenet import user_code
from fastimagenet.errors import UserError, some_of
from fastimagenet.launchers import user_files
from fastimagenet.launchers.sweep.folders import SweepRun
from fastimagenet.launchers.sweep.grid import Setting
from fastimagenet.runs.inputs import Code, code_name
from fastimagenet.runs.locate import find_store
from fastimagenet.runs.origin import read_origin, weights_named_in, without_seen
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.schedule import dump_recipe
from fastimagenet.storage import is_s3
from fastimagenet.store.reader import Store
from fastimagenet.store.subset import subset


class SweepInputs:
    def __init__(self, data: str, store: Store, settings: Sequence[Setting]) -> None:
        self._data = data
        self._store = store
        recipes = [setting.recipe for setting in settings]
        names = {name for recipe in recipes for name in weights_named_in(recipe).values()}
        self._origins = {name: read_origin(name) for name in sorted(names)}
        self._files = {dump_recipe(recipe): user_files.collect(recipe, limited=False) for recipe in recipes}

    def require_unseen_images(self, setting: Setting) -> None:
        """Refuse weights that have trained on all that the setting is scored on. For S3, the runs find that out."""
        recipe = setting.recipe
        if not is_s3(self._data):
            store = subset(self._store, recipe.classes or None, recipe.fraction, recipe.holdout)
            without_seen(
                store, [self._origins[name] for name in weights_named_in(recipe).values()], bool(recipe.holdout)
            )

    def require_same(self, runs: Sequence[SweepRun]) -> None:
        """A finished run is never started again, so it cannot itself say that its inputs have changed."""
        for run in runs:
            if changes := list(self._changes_since(run)):
                raise UserError(
                    f"The inputs of {run.folder} have changed since it began: {'; '.join(changes)}. Restore them, or "
                    "choose another --out. Nothing was started."
                )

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
        if not (folders := user_files.unpack(self._files[text], setting.recipe, scratch)):
            return recipe, {}
        search_path = os.pathsep.join(filter(None, [*folders, os.curdir, os.environ.get("PYTHONPATH")]))
        return recipe, {"PYTHONPATH": search_path, "PYTHONSAFEPATH": "1"}

    def _changes_since(self, run: SweepRun) -> Iterator[str]:
        folder = RunFolder(run.folder)
        if run.state == "new" or not (info := folder.read_info()):
            return
        if run.state == "unfinished" and not any(folder.checkpoints_path.glob("*.safetensors")):
            return  # it begins again
        recipe = run.setting.recipe
        code = {code_name(key, reference): reference for key, reference in recipe.user_code()}
        # Only a run, which builds the user's network, can tell what weights that brings.
        now: dict[str, Code] = {
            name: before.model_copy(update={"files": user_code.file_digests(code[name])})
            for name, before in (info.code or {}).items()
            if before.files is not None
        }
        yield from info.changes_to(
            now, {role: self._origins[name].record for role, name in weights_named_in(recipe).items()}
        )
        stored = {each.index_crc for split in self._store.manifest.splits.values() for each in split.columns.values()}
        if any(pin.checksum not in stored for pins in info.sources.values() for pin in pins.values()):
            yield f"the stored pixels of {self._data}"
