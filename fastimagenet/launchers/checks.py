"""Refusing, before a queue or a bill, what the ranks would refuse at their start."""

from collections.abc import Mapping, Sequence

from fastimagenet import user_code
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import subset
from fastimagenet.errors import UserError
from fastimagenet.launchers.job import Job
from fastimagenet.recipe import Recipe
from fastimagenet.runs.continuing import find_parent, recipe_from, recorded_parent
from fastimagenet.runs.inputs import RunInfo, code_name
from fastimagenet.runs.locate import find_run_info, find_store, sizes_to_read, staged
from fastimagenet.runs.origin import Origin, is_there, read_origin, weights_named_in, without_seen
from fastimagenet.runs.run_folder import CHECKPOINTS_NAME, WEIGHTS_NAME
from fastimagenet.storage import location_of


def check_job(job: Job, recipe: Recipe, processes: int | None) -> None:
    """This is for ranks that see the same DATA and RUN as this machine does."""
    if ":" not in recipe.arch:
        from fastimagenet.models.build import require_known

        require_known(recipe.arch)
    store = find_store(job.data)
    run = job.run if job.command == "train" else None
    info = find_run_info(run) if run else None
    if info:
        require_same_run(job, recipe, info, store.fingerprint)
    elif run:
        _check_parent(job, recipe)
    sizes_to_read(store, recipe, run)
    if run:
        named = weights_named_in(recipe, continues=bool(job.options.continue_from))
        origins = {role: read_origin(name) for role, name in named.items() if is_there(name)}
        require_unchanged(run, recipe, store, origins)
        if origins and not info:
            catalogs = staged(job.data, store, dict.fromkeys(store.manifest.splits, ()))
            require_unseen_images(recipe, catalogs, origins)
    require_batches_to_share(job, [recipe], processes)


def require_same_run(job: Job, recipe: Recipe, info: RunInfo, data_fingerprint: str | None) -> None:
    """With --rescale only the ranks know the recipe, and with --cool-down from another checkpoint."""
    parent = recorded_parent(job.options, [info])
    if not job.options.rescale and (parent or not job.options.cool_down):
        info.require_same(job.run, recipe_from(parent, recipe, job.options), job.seed, data_fingerprint)


def _check_parent(job: Job, recipe: Recipe) -> None:
    """A path that is not here may be on the first machine."""
    address = job.options.continue_from
    if not address or location_of(address).remote or location_of(address).exists():
        recipe_from(find_parent(job.options, ()), recipe, job.options)


def require_batches_to_share(job: Job, recipes: Sequence[Recipe], processes: int | None) -> None:
    if processes and not job.options.rescale:
        from fastimagenet.training.data import check_processes

        check_processes(recipes, processes)


def require_unchanged(run: str, recipe: Recipe, store: Store, origins: Mapping[str, Origin]) -> None:
    """Compare the files that this machine has. Only the ranks can tell what weights the user's code brings."""
    info = find_run_info(run)
    if not info or not any(map(location_of(run).exists, (WEIGHTS_NAME, CHECKPOINTS_NAME))):
        return  # it begins again
    on_disk = {code_name(key, reference): user_code.file_digests(reference) for key, reference in recipe.user_code()}
    named = {name: code for name, code in (info.code or {}).items() if code.files and on_disk.get(name)}
    now = {name: code.model_copy(update={"files": on_disk[name]}) for name, code in named.items()}
    changes = list(info.changes_to(now, {role: each.record for role, each in origins.items()}))
    stored = {each.index_crc for split in store.manifest.splits.values() for each in split.columns.values()}
    if any(each.checksum not in stored for split in info.sources.values() for each in split.values()):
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
