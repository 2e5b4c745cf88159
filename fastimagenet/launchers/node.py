"""`fastimagenet launch node VERB`: the hidden command that launchers run on each machine."""

import ipaddress
import logging
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import ValidationError

from fastimagenet.errors import LostPeerError, StoppedError, TransientError, UserError, explain, printable
from fastimagenet.launchers import code
from fastimagenet.launchers.daemon import Daemon
from fastimagenet.launchers.job import EXIT_STATUSES, LAST_FAILURE, Job, NodePlace, Outcome
from fastimagenet.launchers.local import run_ranks, stage
from fastimagenet.launchers.node_requests import read_request, serve
from fastimagenet.recipe import parse_recipe
from fastimagenet.runs import COPIED_BACK_VARIABLE
from fastimagenet.storage import location_of
from fastimagenet.storage.s3 import ConflictError, S3Prefix

log = logging.getLogger(__name__)


def run_verb(verb: str, words: list[str]) -> None:
    if verb == "run":
        _run_for_ssh()
    elif verb == "background":
        pickle.load(sys.stdin.buffer)()  # from the launcher that started this process, on the same machine
    elif verb.startswith("slurm-"):
        _work_for_slurm(verb, words)
    else:
        serve(verb)


def _run_for_ssh() -> None:
    request = read_request()
    job = Job.model_validate(request["job"])
    os.environ[COPIED_BACK_VARIABLE] = "1"
    daemon = Daemon(job.run, request["host"])
    if job.mark_when_over:
        Path(job.mark_when_over).unlink(missing_ok=True)
    place = NodePlace.model_validate(request["place"])

    def work() -> None:
        if job.first_address_file:
            Path(job.first_address_file).write_text("" if place.first else place.address)
        if job.mark_when_over and location_of(job.run).remote and place.first:
            S3Prefix.at(job.run).delete(LAST_FAILURE)  # an earlier attempt's would hide this one's
        _run_ranks(job, place)

    outcome = _outcome_of(job, work)
    # The launcher stops every node once one has ended, and that must not keep this one from saying why it did.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    is_finished = outcome.kind == "finished"
    if job.options.watch_spot and not is_finished:
        from fastimagenet.training.stopping import has_notice  # the launcher's requests need not import training

        outcome.has_spot_notice = has_notice()
    try:
        daemon.record(outcome)
        if not is_finished:
            print(outcome.message)
    finally:
        if job.mark_when_over and (is_finished or not daemon.told_to_stop.exists()):
            if is_finished or not job.mark_only_when_finished:
                Path(job.mark_when_over).touch()
            if location_of(job.run).remote:  # also for a launcher that stays, since it may have died
                _record_last_failure(job.run, request["host"], outcome)


def _record_last_failure(run: str, host: str, outcome: Outcome) -> None:
    if outcome.kind == "finished":
        S3Prefix.at(run).delete(LAST_FAILURE)
        return
    # An error explains the other machines' losses, and so may replace them.
    condition = {} if outcome.kind == "error" else {"IfNoneMatch": "*"}
    with suppress(ConflictError):
        S3Prefix.at(run).write(LAST_FAILURE, f"{time.ctime()}, {host}: {outcome.message}".encode(), **condition)


def _work_for_slurm(verb: str, words: list[str]) -> None:
    try:
        job = Job.model_validate(read_request())
    except ValidationError:
        print("Another version of fastimagenet submitted this job. Launch it again with this one.", file=sys.stderr)
        sys.exit(EXIT_STATUSES["error"])

    def work() -> None:
        if not all(words):
            raise UserError("scontrol or sinfo did not name the job's nodes. Check that both work in a batch script.")
        job_id, machines, address, peer, first_name, own_name = words
        place = NodePlace(machines=int(machines), address=address, first=own_name == first_name, peer=peer)
        if verb == "slurm-stage":
            stage(job, parse_recipe(job.recipe))
        else:  # below the ports that the kernel hands out
            _run_ranks(job.but(port=job.port or 20_000 + int(job_id) % 10_000), place)

    outcome = _outcome_of(job, work)
    if outcome.kind != "finished":
        print(printable(outcome.message), file=sys.stderr)
    sys.exit(EXIT_STATUSES[outcome.kind])


def _outcome_of(job: Job, work: Callable[[], None]) -> Outcome:
    os.environ.update(job.env)
    # Until the agent takes these over, seconds from now.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.default_int_handler)
    if job.seconds_allowed:
        signal.signal(signal.SIGALRM, _out_of_time)
        signal.alarm(job.seconds_allowed)
    try:
        work()
    except (StoppedError, KeyboardInterrupt) as stop:
        return Outcome(kind="stopped", message=str(stop) or str(StoppedError()), time=time.time())
    except Exception as error:
        may_pass = isinstance(error, LostPeerError | TransientError)
        message = explain(error) or traceback.format_exc()
        return Outcome(kind="lost" if may_pass else "error", message=message, time=time.time())
    return Outcome(kind="finished", time=time.time())


def _out_of_time(*_: object) -> None:
    print("The machines' time is nearly up. Saving and stopping.")
    os.kill(os.getpid(), signal.SIGTERM)


def _run_ranks(job: Job, place: NodePlace) -> None:
    with tempfile.TemporaryDirectory(prefix="fastimagenet-") as scratch:
        schedule = Path(scratch, "schedule.toml")
        schedule.write_text(job.recipe, encoding="utf-8")
        unpacked = code.unpack(job.user_files, parse_recipe(job.recipe), Path(scratch))
        if unpacked:
            os.environ["PYTHONPATH"] = code.search_path(unpacked)
        place = place.but(own_address=_choose_interface(place, job.port))
        try:
            run_ranks(job.but(schedule=str(schedule)), place, safe_path=bool(unpacked))
        except UserError as error:
            message = str(error)
            for folder, original in unpacked.items():  # so that a traceback names the files that the user edits
                message = message.replace(f"{folder}/", f"{original}/")
            raise type(error)(message) from None


def _choose_interface(place: NodePlace, port: int) -> str:
    """Point NCCL and Gloo at the route to the first machine, unless the user has. Returns the address on it."""
    address = _own_address(place.address, port)
    if place.peer and ipaddress.ip_address(address).is_loopback:
        address = _own_address(place.peer, port)  # Debian resolves a machine's own name to 127.0.1.1
    interfaces = psutil.net_if_addrs().items()
    name = next((name for name, each in interfaces if any(one.address.split("%")[0] == address for one in each)), "lo")
    # To NCCL a bare name is a prefix.
    defaults = {"NCCL_SOCKET_IFNAME": f"={name}", "GLOO_SOCKET_IFNAME": name}
    kept = "".join(f" Keeping your {key}={os.environ[key]}." for key in defaults if key in os.environ)
    log.info("The route to %s is through %s, from %s.%s", place.address, name, address, kept)
    for key, value in defaults.items():
        os.environ.setdefault(key, value)
    return address


def _own_address(towards: str, port: int) -> str:
    """This machine's address on the route to `towards`. Nothing is sent."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(towards, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    except OSError as error:
        raise UserError(f"There is no route to {towards}: {error.strerror}. Check that name or address.") from None
