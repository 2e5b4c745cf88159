"""A sweep's inputs, which it reads once. All the runs in its folder have to be made from the same."""

import os
from collections.abc import Sequence
from pathlib import Path

from fastimagenet.errors import UserError, some_of
from fastimagenet.launchers import user_files
from fastimagenet.launchers.run_inputs import require_unchanged, require_unseen_images
from fastimagenet.launchers.sweep.folders import SweepRun
from fastimagenet.launchers.sweep.grid import Setting
from fastimagenet.runs.locate import find_store
from fastimagenet.runs.origin import Origin, read_origin, weights_named_in
from fastimagenet.schedule import dump_recipe
from fastimagenet.storage import is_s3
from fastimagenet.store.reader import Store


class SweepInputs:
    def __init__(self, data: str, store: Store, settings: Sequence[Setting]) -> None:
        self._data = data
        self._store = store
        recipes = [setting.recipe for setting in settings]
        names = {name for recipe in recipes for name in weights_named_in(recipe).values()}
        self._origins = {name: read_origin(name) for name in sorted(names)}
        self._files = {dump_recipe(recipe): user_files.collect(recipe, limited=False) for recipe in recipes}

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
        if not (folders := user_files.unpack(self._files[text], setting.recipe, scratch)):
            return recipe, {}
        search_path = os.pathsep.join(filter(None, [*folders, os.curdir, os.environ.get("PYTHONPATH")]))
        return recipe, {"PYTHONPATH": search_path, "PYTHONSAFEPATH": "1"}

    def _origins_of(self, setting: Setting) -> dict[str, Origin]:
        return {role: self._origins[name] for role, name in weights_named_in(setting.recipe).items()}
