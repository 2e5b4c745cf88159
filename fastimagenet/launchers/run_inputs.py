"""Asking a run's record of inputs before anything is started, queued or rented."""

from collections.abc import Mapping

from fastimagenet import user_code
from fastimagenet.errors import UserError
from fastimagenet.runs.finished import WEIGHTS_NAME
from fastimagenet.runs.inputs import code_name
from fastimagenet.runs.locate import find_run_info
from fastimagenet.runs.origin import Origin, without_seen
from fastimagenet.schedule import Recipe
from fastimagenet.storage import location_of
from fastimagenet.store.reader import Store
from fastimagenet.store.subset import subset


def require_unchanged(run: str, recipe: Recipe, store: Store, origins: Mapping[str, Origin]) -> None:
    """Compare the files that this machine has. Only the ranks can tell what weights the user's code brings."""
    info = find_run_info(run)
    if not info or not any(map(location_of(run).exists, (WEIGHTS_NAME, "checkpoints"))):
        return  # it begins again
    on_disk = {code_name(key, reference): user_code.file_digests(reference) for key, reference in recipe.user_code()}
    named = {name: code for name, code in (info.code or {}).items() if code.files and on_disk.get(name)}
    now = {name: code.model_copy(update={"files": on_disk[name]}) for name, code in named.items()}
    changes = list(info.changes_to(now, {role: each.record for role, each in origins.items()}))
    stored = {each.index_crc for split in store.manifest.splits.values() for each in split.columns.values()}
    if any(pin.checksum not in stored for pins in info.sources.values() for pin in pins.values()):
        changes.append("the stored pixels")
    if changes:
        raise UserError(
            f"{run} holds a run whose inputs have changed since it began: {'; '.join(changes)}. Restore that, or "
            "choose another --out. Nothing was started."
        )


def require_unseen_images(recipe: Recipe, store: Store, origins: Mapping[str, Origin]) -> None:
    """Refuse weights that have trained on all the images that a new run would score."""
    scored = subset(store, recipe.classes or None, recipe.fraction, recipe.holdout)
    without_seen(scored, origins.values(), bool(recipe.holdout))
