"""`fastimagenet launch node VERB`: what launchers run on each machine. Not for typing."""

import os
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fastimagenet.errors import LostPeerError, StoppedError, explain, printable
from fastimagenet.launchers.one_machine import count_processes, run_ranks

if TYPE_CHECKING:
    from fastimagenet.launchers.job import Job, Outcome, Seat


def node(verb: str) -> None:
    from fastimagenet.launchers.node_requests import serve

    {"run": _run_for_ssh, "slurm-run": _run_for_slurm, "slurm-stage": _stage_for_slurm}.get(verb, lambda: serve(verb))()


def _run_for_ssh() -> None:
    from fastimagenet.launchers.daemon import Daemon
    from fastimagenet.launchers.job import Job, Seat
    from fastimagenet.launchers.node_requests import read_request

    request = read_request()
    job = Job.model_validate(request["job"])
    outcome = _run(job, Seat.model_validate(request["seat"]))
    try:
        Daemon(job.run, request["host"]).record(outcome)
        if outcome.kind != "finished":
            print(outcome.message)
    finally:
        if job.mark_when_over and (outcome.kind == "finished" or not job.mark_only_when_finished):
            Path(job.mark_when_over).touch()
            _leave_last_words(job.run, request["host"], outcome)


def _leave_last_words(run: str, host: str, outcome: "Outcome") -> None:
    from fastimagenet.launchers.job import LAST_WORDS
    from fastimagenet.storage.s3 import ConflictError, S3Prefix, is_s3

    if is_s3(run) and outcome.kind == "finished":
        S3Prefix(run).delete(LAST_WORDS)
    elif is_s3(run):
        # An error explains the other machines' losses, and so may replace them.
        unless_said = {} if outcome.kind == "error" else {"IfNoneMatch": "*"}
        with suppress(ConflictError):
            S3Prefix(run).write(LAST_WORDS, f"{time.ctime()}, {host}: {outcome.message}".encode(), **unless_said)


def _run_for_slurm() -> None:
    from fastimagenet.launchers.job import Job
    from fastimagenet.launchers.slurm import ERROR_STATUS, port_of_allocation, seat_in_allocation

    job = Job.model_validate_json(sys.stdin.read())
    outcome = _run(job.model_copy(update={"port": job.port or port_of_allocation()}), seat_in_allocation())
    if outcome.kind != "finished":
        print(printable(outcome.message), file=sys.stderr)
    statuses = {"finished": 0, "lost": LostPeerError.status, "stopped": StoppedError.status, "error": ERROR_STATUS}
    sys.exit(statuses[outcome.kind])


def _stage_for_slurm() -> None:
    from fastimagenet.launchers.job import Job
    from fastimagenet.runs.locate import local_store
    from fastimagenet.schedule import parse_recipe

    job = Job.model_validate_json(sys.stdin.read())
    os.environ.update(job.env)
    count_processes(job.gpus, job.procs)  # before the minutes that staging may take
    local_store(job.data, parse_recipe(job.recipe), job.run)


def _run(job: "Job", seat: "Seat") -> "Outcome":
    from fastimagenet.launchers.job import Outcome, job_name
    from fastimagenet.launchers.network import choose_interface

    os.environ.update(job.env)
    # Until the agent takes these over, seconds from now.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.default_int_handler)
    if job.seconds_allowed:
        signal.signal(signal.SIGALRM, _out_of_time)
        signal.alarm(job.seconds_allowed)
    out = [f"--out={job.run}"] if job.command == "train" else []
    try:
        with tempfile.NamedTemporaryFile("w", prefix="fastimagenet-", suffix=".toml", encoding="utf-8") as recipe:
            recipe.write(job.recipe)
            recipe.flush()
            run_ranks(
                job.command,
                [f"--schedule={recipe.name}", *out, *job.options, "--", job.data],
                job.gpus,
                job.procs,
                max_restarts=job.max_restarts,
                timeout=job.timeout,
                machines=seat.machines,
                address=seat.address,
                port=job.port if seat.machines > 1 else 0,
                own_address=choose_interface(seat, job.port),
                hosts_rendezvous=seat.first,
                name=job_name(job.run),
            )
    except (StoppedError, KeyboardInterrupt):
        return Outcome(kind="stopped", message=str(StoppedError()), time=time.time())
    except Exception as error:
        message = explain(error) or traceback.format_exc()
        return Outcome(kind="lost" if isinstance(error, LostPeerError) else "error", message=message, time=time.time())
    return Outcome(kind="finished", time=time.time())


def _out_of_time(*_: object) -> None:
    print("The machines' time is nearly up. Saving and stopping.")
    os.kill(os.getpid(), signal.SIGTERM)
