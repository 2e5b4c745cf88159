"""A job on a fleet, over ssh: start it, follow it, start it again when a machine is lost, and bring RUN back.

Each node's torchrun agent restarts crashed ranks by itself. What is left to do here is what the agents cannot:
get over the loss of an agent, or of the machine that holds their rendezvous.
"""

import logging
import shlex
from collections.abc import Iterator
from typing import Any

from fastimagenet.errors import StoppedError, UserError, some_of
from fastimagenet.launchers.config import Ssh
from fastimagenet.launchers.fleet import Fleet
from fastimagenet.launchers.host_checks import check_hosts
from fastimagenet.launchers.job import Job, Outcome, Seat
from fastimagenet.launchers.logs import Watch
from fastimagenet.launchers.run_copies import Statuses, Transport
from fastimagenet.launchers.ssh import Host, on_all, on_each
from fastimagenet.processes import undisturbed
from fastimagenet.schedule import parse_recipe
from fastimagenet.storage.s3 import is_s3

COPY_PATIENCE_SECONDS = 60  # for which a failing copy is tried again, and Ctrl-C has no effect

log = logging.getLogger(__name__)


def launch_over_ssh(cluster: Ssh, job: Job, *, detach: bool, dry_run: bool) -> None:
    if dry_run:
        print(*describe_commands(Fleet.listed(cluster), job), sep="\n")
    else:
        Supervisor(Fleet.listed(cluster), job.run).launch(job, detach=detach)


class Supervisor:
    def __init__(self, fleet: Fleet, run: str) -> None:
        self._fleet, self._run = fleet, fleet.run_on_hosts(run)
        self._transport = None if is_s3(run) else Transport(run, self._run)
        self._processes_each = 1

    def launch(self, job: Job, *, detach: bool) -> None:
        job = job.model_copy(update={"run": self._run})
        self._refuse_if_running()
        offsets = self._start(job)
        if detach:
            log.info("The run is going. `launch status`, `launch logs` and `launch stop` take it from here.")
            return
        try:
            outcome = self._see_through(job, Watch(self._fleet, self._run, offsets))
        finally:
            with undisturbed("Still fetching the run."):
                self.bring_back(self.statuses())
        outcome.raise_unless_finished()

    def statuses(self, verb: str = "status", **more: Any) -> Statuses:
        hosts = self._fleet.hosts
        return dict(zip(hosts, on_each(hosts, lambda host: host.ask(verb, run=self._run, **more)), strict=True))

    def stop(self) -> Statuses:
        """Every rank saves and stops, and no launcher that is still attached starts them again."""
        statuses = self.statuses("stop", for_good=True)
        if silent := [host.name for host, each in statuses.items() if isinstance(each, UserError)]:
            log.warning("Cannot reach %s to stop it. Without the others, its ranks end by themselves.", some_of(silent))
        return statuses

    def bring_back(self, statuses: Statuses) -> None:
        if self._transport:
            self._transport.bring_back(statuses, min(self._fleet.wait_seconds, COPY_PATIENCE_SECONDS))

    def _see_through(self, job: Job, watch: Watch) -> Outcome:
        try:
            for restarts_left in range(job.max_restarts, -1, -1):
                outcome = self._wait(watch)
                if outcome.kind != "lost" or not restarts_left:
                    break
                log.warning("%s\nStarting again, at most %d more times.", outcome.message, restarts_left)
                self._fleet.recover(parse_recipe(job.recipe).ranks, self._processes_each)
                # A host that was cut off may still be waiting for the others.
                if any(isinstance(each, dict) and each["called_off"] for each in self.statuses("stop").values()):
                    raise StoppedError
                watch = Watch(self._fleet, self._run, self._start(job))
        except KeyboardInterrupt:
            with undisturbed("Still saving."):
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
        if outcomes[host].kind == "stopped":
            return outcomes[host]
        return outcomes[host].model_copy(update={"message": f"{host.name}: {outcomes[host].message}"})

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
        if self._transport:
            self._transport.send_if_ahead(self.statuses())
        if is_s3(job.data):
            log.info("Staging %s on every node.", job.data)
            on_all(hosts, lambda host: host.ask("stage", None, job=job.model_dump()))
        job = job.model_copy(update={"seconds_allowed": self._fleet.seconds_left()})

        def start(host: Host) -> int:
            seat = Seat(machines=len(hosts), address=address, first=host is hosts[0])
            return host.ask("start", run=job.run, job=job.model_dump(), seat=seat.model_dump())["offset"]

        try:
            offsets = on_all(hosts, start)
        except BaseException:
            self.statuses("stop")
            raise
        log.info("Started on %s, meeting at %s:%d.", some_of(host.name for host in hosts), address, job.port)
        return dict(zip(hosts, offsets, strict=True))


def describe_commands(fleet: Fleet, job: Job) -> Iterator[str]:
    """What a launch may run, for --dry-run."""
    copies = not is_s3(job.run)
    verbs = {"status": True, "check": True, "listen": True, "probe": True, "receive": copies, "stage": is_s3(job.data)}
    verbs |= {"start": True, "follow": True, "stop": True, "send": copies}
    for verb in (verb for verb, used in verbs.items() if used):
        for host in fleet.hosts[:1] if verb in ("listen", "receive", "send") else fleet.hosts:
            yield shlex.join(host.ssh_command(host.node_command(verb)))
    yield f"# They read this job from stdin: {job.model_dump_json()}"
