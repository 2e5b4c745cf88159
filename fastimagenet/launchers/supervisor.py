"""A job on a fleet, over ssh: start it, follow it, start it again when a machine is lost, and bring RUN back.

Each node's torchrun agent restarts crashed ranks by itself. What is left to do here is what the agents cannot:
get over the loss of an agent, or of the machine that holds their rendezvous.
"""

import logging
import shlex
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastimagenet.errors import StoppedError, UserError, some_of
from fastimagenet.launchers.archive import receive_run, send_run
from fastimagenet.launchers.config import Ssh
from fastimagenet.launchers.fleet import Fleet
from fastimagenet.launchers.job import Job, Outcome, Seat
from fastimagenet.launchers.preflight import check_hosts
from fastimagenet.launchers.ssh import Host, on_all, on_each
from fastimagenet.launchers.watch import Watch
from fastimagenet.remote.s3 import is_s3
from fastimagenet.results.run_folder import RunFolder
from fastimagenet.schedule import parse_recipe

log = logging.getLogger(__name__)


def launch_over_ssh(cluster: Ssh, job: Job, *, detach: bool, dry_run: bool) -> None:
    if dry_run:
        print(*describe_commands(Fleet.listed(cluster), job), sep="\n")
    else:
        Supervisor(Fleet.listed(cluster), job.run).launch(job, detach=detach)


class Supervisor:
    def __init__(self, fleet: Fleet, run: str) -> None:
        self._fleet, self._run = fleet, run
        self._local = None if is_s3(run) else RunFolder(Path(run).expanduser())
        self._processes_each = 1

    def launch(self, job: Job, *, detach: bool) -> None:
        self._refuse_if_running()
        offsets = self._start(job)
        if detach:
            log.info("The run is going. `launch status`, `launch logs` and `launch stop` take it from here.")
            return
        try:
            outcome = self._see_through(job, Watch(self._fleet, self._run, offsets))
        except UserError:
            self.bring_back(self.statuses())
            raise
        self.bring_back(self.statuses())
        outcome.raise_unless_finished()

    def statuses(self, verb: str = "status") -> dict[Host, dict[str, Any] | UserError]:
        hosts = self._fleet.hosts
        return dict(zip(hosts, on_each(hosts, lambda host: host.ask(verb, run=self._run)), strict=True))

    def stop(self) -> dict[Host, dict[str, Any] | UserError]:
        """Every rank saves and stops."""
        statuses = self.statuses("stop")
        if silent := [host.name for host, each in statuses.items() if isinstance(each, UserError)]:
            log.warning("Cannot reach %s to stop it. Without the others, its ranks end by themselves.", some_of(silent))
        return statuses

    def bring_back(self, statuses: dict[Host, dict[str, Any] | UserError]) -> None:
        """Copy RUN from the host that has come furthest, unless the copy here is further still."""
        host, progress = _furthest(statuses)
        if self._local is None or host is None or progress < (self._local_progress() or []):
            return
        with host.talk("send", run=self._run) as conversation:
            conversation.reply()
            try:
                receive_run(self._local.root, conversation.output)
            except tarfile.TarError:
                raise UserError(f"The copy of {self._run} from {host.name} broke off. It is whole there.") from None
        log.info("Copied %s back from %s.", self._run, host.name)

    def _see_through(self, job: Job, watch: Watch) -> Outcome:
        for restarts_left in range(job.max_restarts, -1, -1):
            try:
                outcome = self._wait(watch)
                if outcome.kind != "lost" or not restarts_left:
                    break
                log.warning("%s\nStarting again, at most %d more times.", outcome.message, restarts_left)
                self._fleet.recover(parse_recipe(job.recipe).ranks, self._processes_each)
                self.statuses("stop")  # a host that was cut off may still be waiting for the others
                watch = Watch(self._fleet, self._run, self._start(job))
            except KeyboardInterrupt:
                log.info("Stopping every node.")
                self.stop()
                watch.until(seconds=2)
                raise StoppedError from None
        return outcome

    def _wait(self, watch: Watch) -> Outcome:
        """The outcome that explains the others, once nothing is running."""
        watch.until(lambda outcome: outcome.kind != "finished")
        if any(outcome.kind != "finished" for outcome in watch.outcomes.values()):
            self.statuses("stop")
            watch.until(seconds=2)
            watch.abandon()
        outcomes = watch.outcomes
        for host in outcomes:
            # A machine that is being taken away tells its ranks to stop, as a user might.
            if outcomes[host].kind == "stopped" and self._fleet.is_gone(host):
                outcomes[host] = Outcome(kind="lost", message="The machine was taken away.")
        order = ("error", "finished", "lost", "stopped")
        host = min(outcomes, key=lambda each: (order.index(outcomes[each].kind), outcomes[each].time))
        outcome = outcomes[host]
        return (
            outcome
            if outcome.kind == "stopped"
            else outcome.model_copy(update={"message": f"{host.name}: {outcome.message}"})
        )

    def _refuse_if_running(self) -> None:
        running = [host.name for host, each in self.statuses().items() if isinstance(each, dict) and each["running"]]
        if running:
            raise UserError(
                f"{self._run} is already being written by a job on {some_of(running)}. "
                "Follow it with `launch logs --follow`, or end it with `launch stop`."
            )

    def _start(self, job: Job) -> dict[Host, int]:
        """Returns where in each host's log this start begins."""
        hosts = self._fleet.hosts
        address, self._processes_each = check_hosts(hosts, job)
        self._send_local_run()
        if is_s3(job.data):
            log.info("Staging %s on every node.", job.data)
            on_all(hosts, lambda host: host.ask("stage", None, job=job.model_dump()))
        job = job.model_copy(update={"seconds_allowed": self._fleet.seconds_left()})
        try:
            replies = on_all(hosts, lambda host: host.ask("start", **_start_request(job, hosts, host, address)))
        except BaseException:
            self.statuses("stop")
            raise
        log.info("Started on %s, meeting at %s:%d.", some_of(host.name for host in hosts), address, job.port)
        return {host: reply["offset"] for host, reply in zip(hosts, replies, strict=True)}

    def _send_local_run(self) -> None:
        """Give the first host this machine's RUN if that is further on, so that a run can move to new machines."""
        if self._local and (here := self._local_progress()) and here > _furthest(self.statuses())[1]:
            with self._fleet.hosts[0].talk("receive", run=self._run) as conversation:
                with suppress(BrokenPipeError):  # the reply says why
                    send_run(self._local.root, conversation.input)
                conversation.end_input()
                conversation.reply()
            log.info("Sent %s to %s.", self._run, self._fleet.hosts[0].name)

    def _local_progress(self) -> list[int] | None:
        return self._local.progress() if self._local and self._local.read_info() else None


def _start_request(job: Job, hosts: list[Host], host: Host, address: str) -> dict[str, Any]:
    seat = Seat(machines=len(hosts), address=address, first=host is hosts[0])
    return {"run": job.run, "job": job.model_dump(), "seat": seat.model_dump()}


def describe_commands(fleet: Fleet, job: Job) -> Iterator[str]:
    """What a launch would run, for --dry-run."""
    hosts = fleet.hosts
    verbs = ["status", "check", "listen", "probe", *["stage"] * is_s3(job.data), "start", "follow"]
    for verb in verbs + ["send"] * (not is_s3(job.run)):
        for host in hosts[:1] if verb in ("listen", "send") else hosts:
            yield shlex.join(host.ssh_command(host.node_command(verb)))
    yield f"# Each reads this job from its stdin: {job.model_dump_json()}"


def _furthest(statuses: dict[Host, dict[str, Any] | UserError]) -> tuple[Host | None, list[int]]:
    found = [(host, each["progress"]) for host, each in statuses.items() if isinstance(each, dict) and each["progress"]]
    return max(found, key=lambda pair: pair[1], default=(None, []))
