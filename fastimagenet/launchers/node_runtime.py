"""`fastimagenet launch node VERB`: the hidden command that launchers run on each machine."""

import os
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path

from fastimagenet.errors import LostPeerError, StoppedError, explain, printable
from fastimagenet.launchers import user_files
from fastimagenet.launchers.daemon import Daemon
from fastimagenet.launchers.job import LAST_FAILURE, Job, NodePlace, Outcome, job_name
from fastimagenet.launchers.network import choose_interface
from fastimagenet.launchers.node_requests import read_request, serve
from fastimagenet.launchers.one_machine import count_processes, run_ranks
from fastimagenet.launchers.slurm import ERROR_STATUS, place_in_allocation, port_of_allocation
from fastimagenet.runs.locate import local_store
from fastimagenet.schedule import parse_recipe
from fastimagenet.storage.s3 import ConflictError, S3Prefix


def run_verb(verb: str) -> None:
    {"run": _run_for_ssh, "slurm-run": _run_for_slurm, "slurm-stage": _stage_for_slurm}.get(verb, lambda: serve(verb))()


def _run_for_ssh() -> None:
    request = read_request()
    job = Job.model_validate(request["job"])
    outcome = _run(job, NodePlace.model_validate(request["place"]))
    try:
        Daemon(job.run, request["host"]).record(outcome)
        if outcome.kind != "finished":
            print(outcome.message)
    finally:
        if job.mark_when_over and (outcome.kind == "finished" or not job.mark_only_when_finished):
            Path(job.mark_when_over).touch()
            if job.run_on_s3:
                _record_last_failure(job.run, request["host"], outcome)


def _record_last_failure(run: str, host: str, outcome: Outcome) -> None:
    if outcome.kind == "finished":
        S3Prefix.at(run).delete(LAST_FAILURE)
        return
    # An error explains the other machines' losses, and so may replace them.
    condition = {} if outcome.kind == "error" else {"IfNoneMatch": "*"}
    with suppress(ConflictError):
        S3Prefix.at(run).write(LAST_FAILURE, f"{time.ctime()}, {host}: {outcome.message}".encode(), **condition)


def _run_for_slurm() -> None:
    job = Job.model_validate_json(sys.stdin.read())
    outcome = _run(job.model_copy(update={"port": job.port or port_of_allocation()}), place_in_allocation())
    if outcome.kind != "finished":
        print(printable(outcome.message), file=sys.stderr)
    statuses = {"finished": 0, "lost": LostPeerError.status, "stopped": StoppedError.status, "error": ERROR_STATUS}
    sys.exit(statuses[outcome.kind])


def _stage_for_slurm() -> None:
    job = Job.model_validate_json(sys.stdin.read())
    os.environ.update(job.env)
    count_processes(job.gpus, job.procs)  # before the minutes that staging may take
    local_store(job.data, parse_recipe(job.recipe), job.run)


def _run(job: Job, place: NodePlace) -> Outcome:
    os.environ.update(job.env)
    # Until the agent takes these over, seconds from now.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.default_int_handler)
    if job.seconds_allowed:
        signal.signal(signal.SIGALRM, _out_of_time)
        signal.alarm(job.seconds_allowed)
    out, unpacked = [f"--out={job.run}"] if job.command == "train" else [], {}
    try:
        with tempfile.TemporaryDirectory(prefix="fastimagenet-") as scratch:
            (recipe := Path(scratch, "schedule.toml")).write_text(job.recipe, encoding="utf-8")
            unpacked = user_files.unpack(job.user_files, parse_recipe(job.recipe), Path(scratch))
            run_ranks(
                job.command,
                [f"--schedule={recipe}", *out, *job.options, "--", job.data],
                job.gpus,
                job.procs,
                max_restarts=job.max_restarts,
                timeout=job.timeout,
                machines=place.machines,
                address=place.address,
                port=job.port if place.machines > 1 else 0,
                own_address=choose_interface(place, job.port),
                hosts_rendezvous=place.first,
                name=job_name(job.run),
                import_first=list(unpacked),
            )
    except (StoppedError, KeyboardInterrupt):
        return Outcome(kind="stopped", message=str(StoppedError()), time=time.time())
    except Exception as error:
        message = explain(error) or traceback.format_exc()
        for folder, original in unpacked.items():  # so that a traceback names the files that the user edits
            message = message.replace(f"{folder}/", f"{original}/")
        return Outcome(kind="lost" if isinstance(error, LostPeerError) else "error", message=message, time=time.time())
    return Outcome(kind="finished", time=time.time())


def _out_of_time(*_: object) -> None:
    print("The machines' time is nearly up. Saving and stopping.")
    os.kill(os.getpid(), signal.SIGTERM)
