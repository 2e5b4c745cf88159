"""Answering the launcher on a node. It sends each request as a line of JSON on stdin, so no shell sees a path."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import IO, Any

from fastimagenet.errors import TransientError, UserError
from fastimagenet.launchers.code import code_version
from fastimagenet.launchers.daemon import Daemon
from fastimagenet.launchers.job import Job
from fastimagenet.recipe import parse_recipe
from fastimagenet.runs.locate import find_run_info, find_store, local_store, sizes_to_read
from fastimagenet.runs.run_folder import RunFolder, is_run_file
from fastimagenet.storage import location_of
from fastimagenet.utils.files import PARTIAL_SUFFIX, sole_writer, user_path

# Starts each reply, since a login script may print to the same stream.
MARKER = "fastimagenet-reply "
PROBE_SECONDS = 5
Request = dict[str, Any]


def serve(verb: str) -> None:
    try:
        _VERBS[verb](read_request())
    except UserError as error:
        _reply(error=str(error), transient=isinstance(error, TransientError))


def read_request() -> Request:
    return json.loads(sys.stdin.buffer.readline())


def _reply(**content: Any) -> None:
    print(f"\n{MARKER}{json.dumps(content)}", flush=True)


def _job(request: Request) -> Job:
    job = Job.model_validate(request["job"])
    os.environ.update(job.env)
    return job


def _daemon(request: Request) -> Daemon:
    return Daemon(request["run"], request["host"])


def _check(request: Request) -> None:
    """Reply with the facts that the launcher compares among nodes, and with any problems found here."""
    facts: dict[str, Any] = {"version": code_version(), "torch": metadata.version("torch"), "problems": []}
    if facts["version"] != request["version"]:  # it might not understand the rest
        return _reply(**facts)
    job = _job(request)
    # The address at which ssh reached this machine.
    facts["address"] = [*os.environ.get("SSH_CONNECTION", "").split()[2:3], None][0]
    if not job.procs:
        # In a process of its own, since a broken driver can take that down.
        program = "from fastimagenet.distributed.gpus import print_survey; print_survey()"
        facts["gpus"], fault = json.loads(subprocess.check_output([sys.executable, "-c", program]))
        facts["problems"] += [fault] if fault else []
    try:
        store = find_store(job.data)
        facts["fingerprint"] = store.fingerprint
        sizes = sizes_to_read(store, parse_recipe(job.recipe), job.run)
        facts["sizes"] = {
            f"{split}/{size}": store.split(split).columns[str(size)].index_crc
            for split in sizes
            for size in sizes[split]
        }
        for split in () if location_of(job.data).remote else sizes:
            for size in sizes[split]:
                store.column(split, size)
    except TransientError:
        raise
    except UserError as error:
        facts["problems"].append(str(error))
    return _reply(**facts)


def _listen(request: Request) -> None:
    """Hold the rendezvous port open for the others' probes, until the launcher hangs up."""
    both = socket.has_dualstack_ipv6()
    try:
        server = socket.create_server(
            ("", request["port"]), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both, backlog=2048
        )
    except OSError as error:
        raise UserError(
            f"Cannot listen on port {request['port']}: {os.strerror(error.errno or 0)}. Set another port."
        ) from None
    with server:
        _reply()
        sys.stdin.buffer.read()


def _probe(request: Request) -> None:
    try:
        socket.create_connection((request["address"], request["port"]), PROBE_SECONDS).close()
    except OSError as error:
        raise TransientError(
            f"Cannot reach the first machine at {request['address']}:{request['port']}: {error.strerror or error}. "
            "Open the firewall between the machines, or set `address` to the first one's address on their network."
        ) from None
    _reply()


def _stage(request: Request) -> None:
    def exit_on_hang_up() -> None:
        os.read(0, 1)
        os._exit(1)

    job = _job(request)
    threading.Thread(target=exit_on_hang_up, daemon=True).start()
    local_store(job.data, parse_recipe(job.recipe), job.run)
    _reply()


def _start(request: Request) -> None:
    _reply(offset=_daemon(request).start(request))


def _status(request: Request) -> None:
    daemon = _daemon(request)
    run = request["run"]
    outcome = daemon.outcome()
    info = None if location_of(run).remote else find_run_info(run)
    _reply(
        cancelled=daemon.cancelled.exists(),
        identity=info and info.identity(),
        running=daemon.running(),
        outcome=outcome and outcome.model_dump(),
        progress=info and RunFolder(user_path(run)).progress(),
        last_line=[(0, ""), *daemon.lines(0)][-1][1],
    )


def _follow(request: Request) -> None:
    daemon = _daemon(request)
    offset = request["offset"]
    while True:
        going = request["wait"] and daemon.running()
        lines = list(daemon.lines(offset))
        offset = lines[-1][0] if lines else offset
        # Even when empty: writing is how this process learns that the launcher has gone.
        _reply(lines=[text for _, text in lines], offset=offset)
        if not going:
            outcome = daemon.outcome()
            return _reply(ended=True, outcome=outcome and outcome.model_dump())
        time.sleep(0.5)


def _stop(request: Request) -> None:
    daemon = _daemon(request)
    # Other stops follow the loss of a machine, without which the ranks cannot save, and may hang until their timeout.
    seconds_to_save = 0
    if request.get("for_good") and daemon.folder.exists():
        daemon.cancelled.touch()
        seconds_to_save = daemon.seconds_to_save()
        _reply(seconds_to_save=seconds_to_save)  # the launcher waits that much longer for the status
    daemon.stop(seconds_to_save)
    _status(request)


def _send(request: Request) -> None:
    _reply()
    send_run(user_path(request["run"]), sys.stdout.buffer)


def _receive(request: Request) -> None:
    receive_run(user_path(request["run"]), sys.stdin.buffer)
    _reply()


_VERBS: dict[str, Callable[[Request], None]] = {
    each.__name__.removeprefix("_"): each
    for each in (_check, _listen, _probe, _stage, _start, _status, _follow, _stop, _send, _receive)
}


def send_run(root: Path, stream: IO[bytes]) -> None:
    folder = RunFolder(root)
    names = folder.file_names()
    # With a count, since tarfile takes a stream that breaks between two files for a whole one.
    with tarfile.open(fileobj=stream, mode="w|", pax_headers={"files": str(len(names))}) as archive:
        for name in names:
            with folder.open_for_copying(name) as file:
                archive.addfile(archive.gettarinfo(arcname=name, fileobj=file), file)


def receive_run(root: Path, stream: IO[bytes]) -> None:
    """Replace the run in `root` with the one that arrives. A broken transfer changes nothing, and other files stay."""
    with sole_writer(root) as held:
        arrived: list[str] = []
        try:
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                for member in archive:
                    if is_run_file(member.name) and (content := archive.extractfile(member)):
                        arrived.append(member.name)
                        (held.path / member.name).parent.mkdir(parents=True, exist_ok=True)
                        with (held.path / (member.name + PARTIAL_SUFFIX)).open("wb") as file:
                            shutil.copyfileobj(content, file)
                if len(arrived) < int(archive.pax_headers.get("files", 0)):
                    raise tarfile.ReadError("files are missing")
            for name in dict.fromkeys(arrived):
                (held.path / (name + PARTIAL_SUFFIX)).replace(held.path / name)
        except tarfile.TarError as error:
            raise TransientError(f"The copy of the run to {root} broke off: {error}.") from None
        finally:
            for name in arrived:
                (held.path / (name + PARTIAL_SUFFIX)).unlink(missing_ok=True)
        RunFolder(held).delete_outdated(arrived)
