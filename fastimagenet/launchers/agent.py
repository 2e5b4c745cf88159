"""torchrun's elastic agent, run in this process.

That lets it restart only after failures that a restart can cure, and show the first error without those it caused.
"""

import logging
import os
import platform
import signal
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import get_args

from torch.distributed import DistError
from torch.distributed.elastic.agent.server import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from fastimagenet.errors import LostPeerError, StoppedError, UserError
from fastimagenet.launchers.job import (
    AGENT_VARIABLE,
    FailureKind,
    Job,
    NodePlace,
    RankFailure,
    job_name,
    seconds_to_stop,
)
from fastimagenet.training.stopping import stop_signals
from fastimagenet.utils.limits import available_cpus

log = logging.getLogger(__name__)


def run_agent(job: Job, place: NodePlace, processes: int, words: Sequence[str]) -> None:
    """Run `python WORDS` as this machine's ranks, to its end."""
    # Beside a GPU the cores belong to the loader; torch's own threads would only spin on them.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, available_cpus() // processes) if job.procs else 1))
    _prepare_process()
    agent = None
    with tempfile.TemporaryDirectory(prefix="fastimagenet-") as scratch:
        try:
            agent = _Agent(_worker_spec(job, place, processes, words), job, scratch)
            result = agent.run()
        except SignalException:
            raise StoppedError from None
        except (RendezvousError, DistError) as error:
            earlier = f"{agent.failure.message}\n" if agent and agent.failure else ""
            raise LostPeerError(
                f"{earlier}{platform.node()} lost or never met the other machines at {place.address}:{job.port}, "
                f"within {job.options.timeout} s ({type(error).__name__})."
            ) from None
    if result is None or result.is_failed():
        failure = agent.failure or RankFailure("The other machines closed the rendezvous.", "secondary")
        raise {"stopped": StoppedError, "secondary": LostPeerError}.get(failure.kind, UserError)(failure.message)


class _Agent(LocalElasticAgent):
    failure: RankFailure | None = None

    def __init__(self, spec: WorkerSpec, job: Job, scratch: str) -> None:
        super().__init__(spec, DefaultLogsSpecs(scratch), exit_barrier_timeout=job.options.timeout)
        self._job = job

    def _invoke_run(self, role: str = "default") -> RunResult:
        try:
            return super()._invoke_run(role)
        except SignalException as stop:
            if not self._pcontext:
                raise
            # torch would kill the ranks after 30 s, and 2.11 has no setting for that.
            _stop_ranks(self._pcontext, stop.sigval, self._job)
            return RunResult(WorkerState.SUCCEEDED)

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        result = super()._monitor_workers(worker_group)
        if result.is_failed():
            self.failure = _first_cause(result.failures.values())
            if self.failure.kind in ("error", "stopped"):
                self._remaining_restarts = 0
            elif self.failure.kind == "restart":
                log.warning("%s", self.failure.message)
                self._remaining_restarts += 1  # it is no crash, and does not count as one
            elif self._remaining_restarts:
                log.warning("%s\nRestarting, at most %d more times.", self.failure.message, self._remaining_restarts)
        return result


def _stop_ranks(ranks: PContext, number: signal.Signals, job: Job) -> None:
    """Pass a stop signal on, and wait while the ranks save. Raise how they ended, unless they finished the run."""
    for each in set(stop_signals()) - {signal.SIGINT}:  # only a second Ctrl-C means now
        signal.signal(each, lambda *_: None)
    seconds = seconds_to_stop(job.options.timeout)
    setting = "--timeout"
    if number == signal.SIGUSR1 and job.seconds_after_usr1 and job.seconds_after_usr1 < seconds:
        seconds = job.seconds_after_usr1
        setting = "signal_seconds"
    deadline = time.monotonic() + seconds
    killed = "The ranks were killed at a second Ctrl-C."
    with suppress(SignalException):
        ranks.close(number, seconds)
        too_slow = f"The ranks were killed {seconds} s after the stop. If saving takes that long, raise {setting}."
        killed = too_slow if time.monotonic() >= deadline else ""
    ranks.close(signal.SIGKILL)
    if (result := ranks.wait(0)) and not result.is_failed():
        return
    # The signal itself ends a rank that is not training, and so has nothing to save.
    unharmed = {status for each in stop_signals() for status in (-each, 128 + each)}
    failures = [each for each in result.failures.values() if each.exitcode not in unharmed] if result else []
    if not (failures or killed):
        raise StoppedError
    failure = _first_cause(failures) if failures else RankFailure(killed, "crash")
    if failure.kind in ("error", "stopped"):
        raise (UserError if failure.kind == "error" else StoppedError)(failure.message)
    advice = "The run may not have saved. The same command resumes it from its last checkpoint."
    raise StoppedError(f"{killed or failure.message}\n{advice}")


def _first_cause(failures: Collection[ProcessFailure]) -> RankFailure:
    # Ranks that are stuck in a collective outlast the agent's SIGTERM, and it kills them after 30 s.
    prompt = [each for each in failures if each.timestamp < min(other.timestamp for other in failures) + 25]
    return min(map(_report_of, prompt), key=lambda report: (get_args(FailureKind).index(report.kind), report.time))


def _report_of(failure: ProcessFailure) -> RankFailure:
    if reported := failure.error_file_data.get("fastimagenet"):
        return RankFailure(*reported)
    how = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else f"exited with status {failure.exitcode}"
    if failure.exitcode == -signal.SIGKILL:
        how += ", which often means that the machine ran out of memory"
    # The agent sends SIGTERM to the survivors of a failure, and NCCL aborts a rank whose peers time out.
    kind: FailureKind = "secondary" if -failure.exitcode in (signal.SIGTERM, signal.SIGABRT) else "crash"
    return RankFailure(f"Process {failure.local_rank} on {platform.node()} {how}.", kind, failure.timestamp)


def _worker_spec(job: Job, place: NodePlace, processes: int, words: Sequence[str]) -> WorkerSpec:
    host = f"[{place.address}]" if ":" in place.address else place.address
    rendezvous = RendezvousParameters(
        "c10d",
        f"{host}:{job.port if place.machines > 1 else 0}",
        job_name(job.run),  # keeps out the machines of another job that has the same port
        place.machines,
        place.machines,
        local_addr=place.own_address,
        is_host=place.first,
        join_timeout=job.options.timeout,
        read_timeout=job.options.timeout,
    )
    return WorkerSpec(
        "rank",
        processes,
        get_rendezvous_handler(rendezvous),
        entrypoint=sys.executable,
        args=tuple(words),
        max_restarts=job.max_restarts,
        local_addr=place.own_address,
    )


def _prepare_process() -> None:
    os.environ[AGENT_VARIABLE] = str(os.getpid())
    # Ranks that restart on the agent's store would find the last round's addresses in it.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    signals = stop_signals()
    # The agent passes these on to its ranks.
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = ",".join(each.name for each in signals)
    for each in signals:
        signal.signal(each, _stop_before_any_rank)
    for name, logger in logging.root.manager.loggerDict.items():
        if name.startswith("torch.distributed") and isinstance(logger, logging.Logger):
            logger.setLevel(logging.CRITICAL)


def _stop_before_any_rank(number: int, _: object) -> None:
    raise SignalException("stopped", signal.Signals(number))
