"""A sweep's runs, and how each of them stands."""

from pathlib import Path

from fastimagenet.distributed.ranks import under_torchrun
from fastimagenet.errors import UserError
from fastimagenet.files import user_path
from fastimagenet.launchers.sweep.checks import check_settings, naming
from fastimagenet.launchers.sweep.folders import SweepRun, place_runs
from fastimagenet.launchers.sweep.grid import Grid
from fastimagenet.launchers.sweep.inputs import SweepInputs
from fastimagenet.runs.diverged import read_divergence
from fastimagenet.runs.locate import find_store
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.storage.s3 import is_s3
from fastimagenet.training.shards import check_processes


class Plan:
    """Making one checks the whole grid, and writes nothing."""

    def __init__(self, data: str, grid: Grid, out: str, processes: int, rescale: bool) -> None:
        """Each run has that many `processes`."""
        if is_s3(out):
            raise UserError(f"A sweep cannot write to {out}. Give a local folder as --out, and copy it afterwards.")
        if under_torchrun():
            raise UserError("A sweep starts its own processes. Run it without torchrun, and with --gpus-per-run.")
        self.data, self.out, settings, store = data, user_path(out), grid.settings(), find_store(data)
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
