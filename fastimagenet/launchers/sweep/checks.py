"""Finding what would stop a sweep's runs before any of them starts."""

import logging
import shlex
from collections.abc import Sequence

from fastimagenet import user_code
from fastimagenet.errors import UserError, some_of
from fastimagenet.launchers.sweep.folders import SweepRun
from fastimagenet.launchers.sweep.grid import Setting
from fastimagenet.runs.locate import sizes_to_read, split_key
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.schedule import Recipe
from fastimagenet.schedule.checks import BUILT_IN_OPTIMIZERS
from fastimagenet.storage import is_s3, location_of
from fastimagenet.store.reader import Store
from fastimagenet.store.subset import subset

log = logging.getLogger(__name__)


def check_settings(data: str, store: Store, settings: Sequence[Setting]) -> None:
    for setting in settings:
        recipe = setting.recipe
        try:
            sizes_to_read(store, recipe, None)
            if not is_s3(data):  # its labels are not here yet
                subset(store, recipe.classes or None, recipe.fraction, recipe.holdout).split("val")
            _check_names(recipe)
        except UserError as error:
            words = shlex.join(setting.words)
            raise UserError(f"{error}\nThat is for the runs with {words}. Nothing was started.") from None


def warn_of_changes(store: Store, runs: Sequence[SweepRun]) -> None:
    """A finished run is never started again, so it cannot itself say that its code or its pixels have changed."""
    if stale := [run.folder.name for run in runs if run.state == "finished" and _has_changed(store, run)]:
        log.warning(
            "Your code or the stored pixels have changed since these runs finished: %s. They are not repeated, and "
            "`report` keeps them apart from new ones. To repeat them, delete their folders.",
            some_of(stale, 3),
        )


def _has_changed(store: Store, run: SweepRun) -> bool:
    info = RunFolder(run.folder).read_info()
    assert info
    recorded, recipe = info.starts[-1].get("code", {}) if info.starts else {}, run.setting.recipe
    files = {name: user_code.digest(key, name) for key, name in recipe.user_code()}
    stored = {each.index_crc for split in store.manifest.splits.values() for each in split.columns.values()}
    return any(recorded.get(name, {}).get("files", digest) != digest for name, digest in files.items()) or any(
        pin.checksum not in stored for pins in info.sources.values() for pin in pins.values()
    )


def _check_names(recipe: Recipe) -> None:
    from fastimagenet.models.build import require_known
    from fastimagenet.training.step.optimizers.by_name import find_optimizer

    require_known(recipe.arch)
    if recipe.optimizer not in BUILT_IN_OPTIMIZERS:
        find_optimizer(recipe.optimizer, recipe.optimizer_options)
    for key, reference in recipe.user_code():
        user_code.load(key, reference)
    for key, weights in (("pretrained", recipe.pretrained), ("teacher", recipe.teacher)):
        is_path = isinstance(weights, str) and weights and ":" not in weights  # and no timm:NAME or s3:// address
        if is_path and not location_of(split_key(str(weights))[0]).exists():
            raise UserError(f"{key} names {weights}, which does not exist. Give a run folder or a weights file.")
