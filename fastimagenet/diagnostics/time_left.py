"""Adding the time that is left to a run's metrics."""

from fastimagenet.diagnostics.forecast import Forecast
from fastimagenet.diagnostics.step_times import measure_step_times
from fastimagenet.training.callbacks import Callback, Metrics, Run
from fastimagenet.training.parts import Parts


class TimeLeft(Callback):
    def __init__(self, parts: Parts) -> None:
        self._parts, self._epochs = parts, parts.epochs
        self._saving: dict[str, float] | None = None

    def on_start(self, run: Run) -> None:
        parts, self._steps_seen = self._parts, run.step
        with parts.step.buffers_kept():
            times = measure_step_times(
                parts.remaining, parts.preflight, parts.data, parts.prefetcher, parts.setup.world
            )
        self._forecast = Forecast(self._epochs, *times)

    def on_log(self, run: Run, metrics: Metrics) -> None:
        if self._saving:  # the last epoch's checkpoint came after its on_epoch
            self._forecast.saved(self._saving["save"])
        self._forecast.trained(self._epochs[run.epoch], run.step - self._steps_seen, sum(metrics["seconds"].values()))
        self._steps_seen, self._saving = run.step, None
        metrics["eta_seconds"] = self._forecast.seconds_left(run.epoch, metrics["step"])

    def on_epoch(self, run: Run, metrics: Metrics) -> None:
        self._saving = metrics["seconds"]
        if "validate" in metrics["seconds"]:
            self._forecast.validated(self._epochs[run.epoch].phase, metrics["seconds"]["validate"])
        metrics["eta_seconds"] = self._forecast.seconds_left(run.epoch + 1, 0)
