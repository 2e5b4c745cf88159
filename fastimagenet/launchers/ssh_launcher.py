"""Running a job over ssh: start it, follow it, start it again when a machine is lost, and copy RUN back.

Each node's torchrun agent restarts crashed ranks by itself. This handles what the agents cannot: the loss of an
agent, or of the machine that hosts their rendezvous.
"""

import copy
import json
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fastimagenet.errors import StoppedError, TransientError, UserError, some_of
from fastimagenet.launchers.code import code_version
from fastimagenet.launchers.fleet import Fleet, LogFollower
from fastimagenet.launchers.job import Job, NodePlace, Outcome, StatusRow
from fastimagenet.launchers.ssh import (
    ANSWER_SECONDS,
    Host,
    Problems,
    answers_among,
    as_one_error,
    dry_run_hosts,
    errors_among,
    on_all,
    on_each,
    only_warnings,
)
from fastimagenet.recipe import parse_recipe
from fastimagenet.runs.run_folder import RunFolder, is_run_file
from fastimagenet.storage import location_of
from fastimagenet.utils.files import user_path
from fastimagenet.utils.processes import undisturbed

log = logging.getLogger(__name__)

Facts = dict[Host, dict[str, Any]]
_MUST_AGREE = {
    "torch": "torch version",
    "gpus": "number of GPUs",
    "fingerprint": "data fingerprint",
    "sizes": "stored sizes",
}
Statuses = dict[Host, dict[str, Any] | UserError]
RETRY_SECONDS = 3
COPY_PATIENCE_SECONDS = 60  # for which a failing copy is tried again, and Ctrl-C has no effect


class SshLauncher:
    def __init__(self, fleet: Fleet, run: str) -> None:
        self._fleet = fleet
        self._given_run = run
        self._run = fleet.run_on_hosts(run)
        self._copies = None if location_of(run).remote else RunCopies(run, self._run)
        self._processes_each = 1
        self._restarts = 0
        self._is_detached = False

    def launch(self, job: Job, *, detach: bool) -> None:
        job = job.but(run=self._run)
        self._refuse_if_running()
        try:
            self._fleet.prepare()
            offsets = self._start(job)
        except TransientError as error:
            if not (self._fleet.is_rented and self._may_restart(job, str(error))):
                raise
            offsets = self._restart(job)
        if detach:
            log.info("The run is going. `launch status`, `launch logs` and `launch stop` take it from here.")
            return
        try:
            outcome = self._supervise(job, self._follow(offsets))
        finally:
            with undisturbed("Still fetching the run."):
                self.copy_back(self.statuses())
        outcome.raise_unless_finished()

    def supervise_detached(self, job: Job) -> None:
        """Go on after `launch` has detached, as if it had not."""
        self._is_detached = True
        self._supervise(job, self._follow(dict.fromkeys(self._fleet.hosts, 0))).raise_unless_finished()

    def dry_run(self, job: Job, *, detach: bool) -> None:
        fleet = Fleet(dry_run_hosts(self._fleet.hosts), self._fleet.wait_seconds)
        with only_warnings():
            SshLauncher(fleet, self._given_run).launch(job, detach=detach)

    def status(self) -> list[StatusRow]:
        statuses = self.statuses()
        rows = [_state_of(host, each) for host, each in statuses.items()]
        states = {row.state for row in rows}
        if "running" not in states and states - {"never started", "unreachable"}:
            self.copy_back(statuses)
        return rows

    def logs(self, *, follow: bool) -> None:
        follower = LogFollower(self._fleet, self._run, dict.fromkeys(self._fleet.hosts, 0), wait=follow)
        follower.until()
        if lost := [f"{host.name}: {each.message}" for host, each in follower.outcomes.items() if each.kind == "lost"]:
            raise UserError("\n".join(lost))

    def stop(self) -> None:
        with undisturbed("Still saving the run."):
            self.copy_back(self._stop_for_good())

    def statuses(self, verb: str = "status", **more: Any) -> Statuses:
        return on_each(self._fleet.hosts, lambda host: host.ask(verb, run=self._run, **more))

    def _stop_for_good(self) -> Statuses:
        """Make every rank save and stop, and keep any attached launcher from starting them again."""
        statuses = self.statuses("stop", for_good=True)
        if silent := [host.name for host, _ in errors_among(statuses)]:
            log.warning("Cannot reach %s to stop it. Without the others, its ranks end by themselves.", some_of(silent))
        return statuses

    def copy_back(self, statuses: Statuses) -> None:
        if self._copies:
            self._copies.copy_back(statuses, min(self._fleet.wait_seconds, COPY_PATIENCE_SECONDS))

    def _follow(self, offsets: dict[Host, int]) -> LogFollower:
        fleet = copy.copy(self._fleet)
        if self._is_detached:  # its user may take this machine off the network, and that must not end the run
            fleet.wait_seconds += fleet.seconds_left() or 0
        return LogFollower(fleet, self._run, offsets)

    def _supervise(self, job: Job, follower: LogFollower) -> Outcome:
        try:
            while True:
                outcome = self._wait(follower)
                leaving = [host for host, each in follower.outcomes.items() if each.has_spot_notice]
                if leaving and outcome.kind in ("lost", "stopped") and self._fleet.is_rented:
                    # The run has saved and nothing has failed, so this is not counted as a restart.
                    log.warning("Replacing %s, which EC2 is taking back.", some_of(host.name for host in leaving))
                    self._fleet.give_up(leaving)
                elif outcome.kind != "lost" or not self._may_restart(job, outcome.message):
                    return outcome
                follower = self._follow(self._restart(job))
        except KeyboardInterrupt:
            with undisturbed("Still saving."):
                log.info("Stopping every node.")
                self._stop_for_good()
                follower.until(seconds=2)
            raise StoppedError from None

    def _may_restart(self, job: Job, reason: str) -> bool:
        if (left := job.max_restarts - self._restarts) > 0:
            log.warning("%s\nStarting again, at most %d more times.", reason, left)
            self._restarts += 1
        return left > 0

    def _restart(self, job: Job) -> dict[Host, int]:
        """Mend the fleet and start the job. A connection that fails meanwhile costs another restart."""
        while True:
            try:
                self._fleet.recover(parse_recipe(job.recipe).ranks, self._processes_each)
                # A host that was cut off may still be waiting for the others.
                if any(each["cancelled"] for each in answers_among(self.statuses("stop")).values()):
                    raise StoppedError
                return self._start(job)
            except TransientError as error:
                if not self._may_restart(job, str(error)):
                    raise

    def _wait(self, follower: LogFollower) -> Outcome:
        """Wait until no host runs the job, and return the outcome that best explains why."""
        follower.until(lambda outcome: outcome.kind != "finished")
        if any(outcome.kind != "finished" for outcome in follower.outcomes.values()):
            self.statuses("stop")
            follower.until(seconds=2)
            follower.abandon()
        outcomes = follower.outcomes
        for host in outcomes:
            # A machine that is being taken away tells its ranks to stop, as a user might.
            if outcomes[host].kind == "stopped" and self._fleet.is_gone(host):
                outcomes[host] = outcomes[host].but(kind="lost", message="It was taken away.")
        order = ("error", "finished", "lost", "stopped")
        host = min(outcomes, key=lambda each: (order.index(outcomes[each].kind), outcomes[each].time))
        if outcomes[host].kind == "stopped":
            return outcomes[host]
        return outcomes[host].but(message=f"{host.name}: {outcomes[host].message}")

    def _refuse_if_running(self) -> None:
        running = [host.name for host, each in answers_among(self.statuses()).items() if each["running"]]
        if running:
            raise UserError(
                f"{self._run} is already being written by a job on {some_of(running)}. "
                "Follow it with `launch logs --follow`, or end it with `launch stop`."
            )

    def _start(self, job: Job) -> dict[Host, int]:
        """Check the hosts and start the job. Return the offset in each host's log at which its output begins."""
        hosts = self._fleet.hosts
        address, self._processes_each = _check_hosts(hosts, job)
        if self._copies:
            self._copies.send_if_ahead(self.statuses())
        if parent := _run_here_of(job.options.continue_from):
            RunCopies(parent, parent).send_if_ahead(on_each(hosts, lambda host: host.ask("status", run=parent)))
        if location_of(job.data).remote:
            log.info("Staging %s on every node.", job.data)
            on_all(hosts, lambda host: host.ask("stage", None, job=job.model_dump()))
        job = job.but(seconds_allowed=self._fleet.seconds_left())

        def start(host: Host) -> int:
            place = NodePlace(machines=len(hosts), address=address, first=host is hosts[0])
            return host.ask("start", run=job.run, job=job.model_dump(), place=place.model_dump())["offset"]

        try:
            offsets = on_all(hosts, start)
        except BaseException:
            self.statuses("stop")
            raise
        log.info("Started on %s, meeting at %s:%d.", some_of(host.name for host in hosts), address, job.port)
        return offsets


def _run_here_of(address: str | None) -> str | None:
    """Return the run folder on this machine that `address` is, or is a checkpoint of."""
    if not address or location_of(address).remote:
        return None
    path = Path(address)
    folder = path.parent.parent if is_run_file(f"{path.parent.name}/{path.name}") else path
    return str(folder) if RunFolder(user_path(folder)).info_path.exists() else None


def _state_of(host: Host, status: dict[str, Any] | UserError) -> StatusRow:
    if isinstance(status, UserError):
        return StatusRow(host.name, "unreachable", str(status))
    if outcome := status["outcome"]:
        return StatusRow(host.name, outcome["kind"], outcome["message"])
    state = "running" if status["running"] else "never started"
    return StatusRow(host.name, state, status["last_line"])


class NotSavedError(UserError):
    """RUN is on `hosts`, or may be, and could not be brought here."""

    def __init__(self, message: str, hosts: list[Host]) -> None:
        super().__init__(message)
        self.hosts = hosts


class RunCopies:
    def __init__(self, local: str, on_hosts: str) -> None:
        self._local = RunFolder(user_path(local), shown_as=local)
        self._on_hosts = on_hosts

    def send_if_ahead(self, statuses: Statuses) -> None:
        """Give the first host the copy that is furthest on, so that a run can move to new machines.

        The ranks pass on only the checkpoint. This brings the rest, such as the best weights so far, to the host
        from which the run is copied back.
        """
        self._require_one_run(statuses)
        first = next(iter(statuses))
        on_first = _furthest({first: statuses[first]})[1]
        host, progress = _furthest(statuses)
        if host and progress > max(on_first, self._progress()):
            host.fetch_run(self._on_hosts, self._local.root)
        if self._progress() > on_first:
            first.send_run(self._local.root, self._on_hosts)
            log.info("Sent %s to %s.", self._local.name, first.name)

    def copy_back(self, statuses: Statuses, patience: float) -> None:
        """Copy RUN from the host that has come furthest, if that is further than here."""
        self._require_one_run(statuses)
        if statuses and not answers_among(statuses):
            raise NotSavedError(f"No host answers, so {self._local.name} was not copied back.", list(statuses))
        host, progress = _furthest(statuses)
        deadline = time.monotonic() + patience
        # Another command may be copying it too, and then this one only has to wait.
        while host and progress > self._progress():
            try:
                host.fetch_run(self._on_hosts, self._local.root)
                log.info("Copied %s back from %s.", self._local.name, host.name)
                return
            except (UserError, OSError) as error:
                problem = f"{self._local.name} was not copied back from {host.name}: {str(error).rstrip('.')}."
                if time.monotonic() > deadline:
                    raise NotSavedError(f"{problem} Mend that, and run `launch stop` to try again.", [host]) from None
                log.warning("%s Trying again.", problem)
                time.sleep(RETRY_SECONDS)

    def _progress(self) -> list[int]:
        return self._local.progress() if self._local.info_path.exists() else []

    def _require_one_run(self, statuses: Statuses) -> None:
        info = self._local.read_info()
        for host, each in answers_among(statuses).items():
            if info and each["identity"] not in (None, info.identity()):
                raise UserError(
                    f"{self._local.name} holds one run here and another on {host.name}, with a different recipe, "
                    "seed or data set. Neither was touched. Move one of them, or choose another --out."
                )


def _furthest(statuses: Statuses) -> tuple[Host | None, list[int]]:
    found = [(host, each["progress"]) for host, each in answers_among(statuses).items() if each["progress"]]
    return max(found, key=lambda pair: pair[1], default=(None, []))


def _check_hosts(hosts: Sequence[Host], job: Job) -> tuple[str, int]:
    """Return the address of the hosts' rendezvous, and the number of processes that each will run."""
    version = code_version()
    answers = on_each(hosts, lambda host: host.ask("check", version=version, job=job.model_dump()))
    problems = errors_among(answers)
    facts: Facts = {}
    for host, answer in answers_among(answers).items():
        if answer["version"] == version:
            facts[host] = answer
        else:
            problem = f"It has fastimagenet {answer['version']}, and this is {version}. Install the same."
            problems.append((host, problem))
    problems += _faults(facts, job)
    address = hosts[0].address or facts.get(hosts[0], {}).get("address") or hosts[0].target.rpartition("@")[2]
    if hosts[0] in facts:
        problems += _unable_to_meet(list(facts), address, job.port)
    if problems:
        problems.sort(key=lambda problem: hosts.index(problem[0]))
        raise as_one_error(problems, "Nothing was started, because of these problems:\n")
    return address, job.procs or job.gpus or facts[hosts[0]]["gpus"]


def _faults(facts: Facts, job: Job) -> Iterator[tuple[Host, str]]:
    for host, each in facts.items():
        yield from ((host, problem) for problem in each["problems"])
        if not job.procs and each["gpus"] < (job.gpus or 1):
            needed = job.gpus or "some"
            yield host, f"torch sees {each['gpus']} GPUs, and needs {needed}. Check nvidia-smi, or set procs."
    for key, words in _MUST_AGREE.items():
        values = {host: json.dumps(each[key], sort_keys=True) for host, each in facts.items() if key in each}
        if len(set(values.values())) > 1 and not (key == "gpus" and job.gpus):
            usual = Counter(values.values()).most_common(1)[0][0]
            example = next(host for host in values if values[host] == usual)
            for host in (host for host in values if values[host] != usual):
                yield host, f"Its {words} is {values[host]}, and {example.name} has {usual}. Make them the same."
            if key == "fingerprint":
                break  # other data has other sizes too


def _unable_to_meet(hosts: Sequence[Host], address: str, port: int) -> Problems:
    try:
        with hosts[0].request("listen", ANSWER_SECONDS, port=port) as listener:
            listener.reply()
            answers = on_each(hosts, lambda host: host.ask("probe", address=address, port=port))
            listener.finish()  # so that the port is free again
    except UserError as error:
        return [(hosts[0], error)]
    return errors_among(answers)
