"""Finding what would stop a sweep's runs before any of them starts."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fastimagenet import user_code
from fastimagenet.errors import UserError
from fastimagenet.launchers.sweep.grid import Setting
from fastimagenet.runs.locate import sizes_to_read
from fastimagenet.runs.origin import is_there, weights_named_in
from fastimagenet.schedule import Recipe
from fastimagenet.schedule.checks import BUILT_IN_OPTIMIZERS
from fastimagenet.storage import is_s3
from fastimagenet.store.reader import Store
from fastimagenet.store.subset import subset


def check_settings(data: str, store: Store, settings: Sequence[Setting]) -> None:
    for setting in settings:
        recipe = setting.recipe
        with naming(setting):
            sizes_to_read(store, recipe, None)
            if not is_s3(data):  # its labels are not here yet
                subset(store, recipe.classes or None, recipe.fraction, recipe.holdout).split("val")
            _check_names(recipe)


@contextmanager
def naming(setting: Setting) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        words = shlex.join(setting.words)
        raise UserError(f"{error}\nThat is for the runs with {words}. Nothing was started.") from None


def _check_names(recipe: Recipe) -> None:
    from fastimagenet.models.build import require_known
    from fastimagenet.training.step.optimizers.by_name import find_optimizer

    require_known(recipe.arch)
    if recipe.optimizer not in BUILT_IN_OPTIMIZERS:
        find_optimizer(recipe.optimizer, recipe.optimizer_options)
    for key, reference in recipe.user_code():
        user_code.load(key, reference)
    for key, weights in weights_named_in(recipe).items():
        if not is_there(weights):
            raise UserError(f"{key} names {weights}, which does not exist. Give a run folder or a weights file.")
