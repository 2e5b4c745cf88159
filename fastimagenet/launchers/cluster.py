"""What the command line asks of any cluster: make a job, then launch, follow or stop it."""

import logging
import signal
from collections.abc import Mapping
from typing import Any, Literal, Protocol

from fastimagenet import user_code
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import subset
from fastimagenet.errors import UserError, printable
from fastimagenet.launchers import code as user_files
from fastimagenet.launchers import config
from fastimagenet.launchers.ec2.launch import Ec2Launcher
from fastimagenet.launchers.fleet import Fleet
from fastimagenet.launchers.job import HostState, Job
from fastimagenet.launchers.slurm.launcher import SlurmLauncher
from fastimagenet.launchers.ssh_launcher import SshLauncher
from fastimagenet.recipe import Recipe, dump_recipe, override_warnings
from fastimagenet.runs.inputs import code_name
from fastimagenet.runs.locate import find_run_info, find_store, sizes_to_read, staged
from fastimagenet.runs.origin import Origin, is_there, read_origin, weights_named_in, without_seen
from fastimagenet.runs.recipe_of_run import recipe_of_run
from fastimagenet.runs.run_folder import WEIGHTS_NAME
from fastimagenet.storage import location_of
from fastimagenet.training.data import check_processes

log = logging.getLogger(__name__)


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


# Names the doctor's job, for `launch status` and `launch stop`.
DOCTOR_RUN = "fastimagenet-doctor"


class Launcher(Protocol):
    """One run on one cluster."""

    def launch(self, job: Job, *, detach: bool) -> None:
        """Start `job`. Without `detach`, print its logs until it ends, and raise unless it has finished."""

    def dry_run(self, job: Job, *, detach: bool) -> None:
        """Check what `launch` would check, print what it would do, and change nothing."""

    def status(self) -> list[HostState]:
        """Return how the run stands on each machine, and copy RUN back if it has ended."""

    def logs(self, *, follow: bool) -> None: ...

    def stop(self) -> None:
        """Make the ranks save and stop, copy RUN back, and release whatever is rented."""


def launcher_for(cluster: config.Cluster, run: str | None) -> Launcher:
    """Without `run`, which only EC2 allows, the launcher can stop all runs in the region."""
    run = run and location_of(run).address  # a job is found by its RUN, so that needs one spelling
    if isinstance(cluster, config.Ec2):
        return Ec2Launcher(cluster, run)
    if not isinstance(cluster, config.Ssh | config.Slurm):
        raise UserError("A run on this machine is an ordinary process. Ctrl-C or SIGTERM saves and stops it.")
    if not run:
        raise UserError("--all is for EC2. Give RUN.")
    return SlurmLauncher(cluster, run) if isinstance(cluster, config.Slurm) else SshLauncher(Fleet.listed(cluster), run)


def stop_on_hang_up() -> None:
    """Make closing the terminal or a plain kill stop the nodes and release what is rented, as Ctrl-C does."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # not under nohup
            signal.signal(number, signal.default_int_handler)


def launch(cluster: config.Cluster, job: Job, *, detach: bool, dry_run: bool) -> None:
    stop_on_hang_up()
    launcher = launcher_for(cluster, job.run)
    if dry_run:
        launcher.dry_run(job, detach=detach)
        for line in user_files.describe(job.user_files):
            print(printable(line))
    else:
        launcher.launch(job, detach=detach)


def make_job(
    cluster: config.Cluster, command: Literal["train", "doctor"], given: Mapping[str, Any], options: list[str]
) -> Job:
    """Check what can be checked here. `given` are the command's parsed arguments, and `options` those to pass on."""
    doctor = command == "doctor"
    overrides = given["overrides"] or ()
    recipe = recipe_of_run(None if doctor else given["out"], given["schedule"], overrides, given["epochs"])
    for warning in override_warnings(given["schedule"], overrides):
        log.warning("%s", warning)
    run = DOCTOR_RUN if doctor else location_of(given["out"]).address
    job = job_on(cluster, location_of(given["data"]).address, run, recipe, options, given["timeout"])
    if doctor:
        job = job.model_copy(update={"command": command, "options": [*options, "--marked"], "max_restarts": 0})
    # Hosts of your own may have other files, or reach an S3 that this machine cannot, and check for themselves.
    if not isinstance(cluster, config.Ssh):
        if isinstance(cluster, config.Ec2) and not job.data_on_s3:
            raise UserError(
                "On EC2, DATA must be on S3. Copy the store there with `aws s3 sync`, and give its address."
            )
        check_run(recipe, given, None if doctor else run, cluster.processes())  # before a queue or a bill
    elif not (doctor or job.run_on_s3 or job.data_on_s3 or given["rescale"]) and (info := find_run_info(run)):
        info.require_same(run, recipe, given["seed"], None)
    return job


def job_on(cluster: config.Cluster, data: str, run: str, recipe: Recipe, options: list[str], timeout: int) -> Job:
    return Job(
        data=data,
        run=run,
        recipe=dump_recipe(recipe),
        user_files=user_files.collect(recipe),
        options=options,
        timeout=timeout,
        env=cluster.environment(),
        **cluster.model_dump(include={"gpus", "procs", "port", "max_restarts"}),
    )


def check_run(recipe: Recipe, given: Mapping[str, Any], run: str | None, processes: int | None) -> None:
    """Check what the ranks would refuse at their start. This is for ranks that see the same DATA and RUN as here."""
    if ":" not in recipe.arch:
        from fastimagenet.models.build import require_known

        require_known(recipe.arch)
    store = find_store(given["data"])
    if run and not given["rescale"] and (info := find_run_info(run)):
        info.require_same(run, recipe, given["seed"], store.fingerprint)
    sizes_to_read(store, recipe, run)
    if run:
        named = weights_named_in(recipe)
        if given["continue_from"]:
            named.pop("pretrained", None)  # the checkpoint takes their place
        origins = {role: read_origin(name) for role, name in named.items() if is_there(name)}
        require_unchanged(run, recipe, store, origins)
        if origins and not find_run_info(run):
            catalogs = staged(given["data"], store, dict.fromkeys(store.manifest.splits, ()))
            require_unseen_images(recipe, catalogs, origins)
    if processes and not given["rescale"]:
        check_processes([recipe], processes)
