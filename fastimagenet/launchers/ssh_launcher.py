"""Running a job over ssh: start it, follow it, start it again when a machine is lost, and copy RUN back.

Each node's torchrun agent restarts crashed ranks by itself. This handles what the agents cannot: the loss of an
agent, or of the machine that hosts their rendezvous.
"""

import copy
import logging
from typing import Any

from fastimagenet.errors import StoppedError, TransientError, UserError, some_of
from fastimagenet.launchers.fleet import Fleet
from fastimagenet.launchers.host_checks import check_hosts
from fastimagenet.launchers.job import HostState, Job, NodePlace, Outcome
from fastimagenet.launchers.logs import LogFollower
from fastimagenet.launchers.rehearsal import rehearsal, rehearsed
from fastimagenet.launchers.run_copies import RunCopies, Statuses
from fastimagenet.launchers.ssh import Host, on_all, on_each
from fastimagenet.processes import undisturbed
from fastimagenet.schedule import parse_recipe
from fastimagenet.storage.s3 import is_s3

COPY_PATIENCE_SECONDS = 60  # for which a failing copy is tried again, and Ctrl-C has no effect

log = logging.getLogger(__name__)


class SshLauncher:
    def __init__(self, fleet: Fleet, run: str) -> None:
        self._fleet, self._given_run, self._run = fleet, run, fleet.run_on_hosts(run)
        self._copies = None if is_s3(run) else RunCopies(run, self._run)
        self._processes_each, self._restarts = 1, 0
        self._is_detached = False

    def launch(self, job: Job, *, detach: bool) -> None:
        job = job.model_copy(update={"run": self._run})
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
        fleet = Fleet(rehearsed(self._fleet.hosts), self._fleet.wait_seconds)
        with rehearsal():
            SshLauncher(fleet, self._given_run).launch(job, detach=detach)

    def status(self) -> list[HostState]:
        statuses = self.statuses()
        rows = [_state_of(host, each) for host, each in statuses.items()]
        states = {row["state"] for row in rows}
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
        hosts = self._fleet.hosts
        return dict(zip(hosts, on_each(hosts, lambda host: host.ask(verb, run=self._run, **more)), strict=True))

    def _stop_for_good(self) -> Statuses:
        """Make every rank save and stop, and keep any attached launcher from starting them again."""
        statuses = self.statuses("stop", for_good=True)
        if silent := [host.name for host, each in statuses.items() if isinstance(each, UserError)]:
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
                if any(isinstance(each, dict) and each["cancelled"] for each in self.statuses("stop").values()):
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
                outcomes[host] = outcomes[host].model_copy(update={"kind": "lost", "message": "It was taken away."})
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
        """Check the hosts and start the job. Return the offset in each host's log at which its output begins."""
        hosts = self._fleet.hosts
        address, self._processes_each = check_hosts(hosts, job)
        if self._copies:
            self._copies.send_if_ahead(self.statuses())
        if job.data_on_s3:
            log.info("Staging %s on every node.", job.data)
            on_all(hosts, lambda host: host.ask("stage", None, job=job.model_dump()))
        job = job.model_copy(update={"seconds_allowed": self._fleet.seconds_left()})

        def start(host: Host) -> int:
            place = NodePlace(machines=len(hosts), address=address, first=host is hosts[0])
            return host.ask("start", run=job.run, job=job.model_dump(), place=place.model_dump())["offset"]

        try:
            offsets = on_all(hosts, start)
        except BaseException:
            self.statuses("stop")
            raise
        log.info("Started on %s, meeting at %s:%d.", some_of(host.name for host in hosts), address, job.port)
        return dict(zip(hosts, offsets, strict=True))


def _state_of(host: Host, status: dict[str, Any] | UserError) -> HostState:
    if isinstance(status, UserError):
        return HostState(host=host.name, state="unreachable", detail=str(status))
    if outcome := status["outcome"]:
        return HostState(host=host.name, state=outcome["kind"], detail=outcome["message"])
    state = "running" if status["running"] else "never started"
    return HostState(host=host.name, state=state, detail=status["last_line"])
