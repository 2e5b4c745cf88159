"""A recipe's size, batch and learning rate as one picture."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastimagenet.reports.charts import INK, colour, style_axes
from fastimagenet.reports.figures import save_figure
from fastimagenet.schedule import Epoch

RATE_POINTS = 2000


def write_schedule_plot(epochs: Sequence[Epoch], title: str, path: Path) -> None:
    with matplotlib.style.context(["default", {"text.parse_math": False}]):  # a name may have $ in it
        figure = Figure(figsize=(8, 6.5), layout="constrained")
        figure.suptitle(title, color=INK, fontweight="bold")
        size, batch, rate = panels = figure.subplots(3, sharex=True)
        size.stairs([epoch.phase.size for epoch in epochs], baseline=None, color=colour(0), linewidth=2)
        batch.stairs([epoch.global_batch for epoch in epochs], baseline=None, color=colour(0), linewidth=2)
        rate.plot(*zip(*_rates(epochs), strict=True), color=colour(0), linewidth=2)
        for axes, label in zip(panels, ("size in pixels", "global batch", "learning rate"), strict=True):
            axes.set(ylabel=label, ylim=(0, 1.1 * axes.get_ylim()[1]))
            style_axes(axes)
        rate.set(xlabel="epochs", xlim=(0, len(epochs)))
        rate.xaxis.set_major_locator(MaxNLocator(integer=True))
        save_figure(figure, path)


def _rates(epochs: Sequence[Epoch]) -> list[tuple[float, float]]:
    each = max(RATE_POINTS // len(epochs), 2)
    return [
        (epoch.number + (step + 1) / epoch.steps, epoch.rate(step))
        for epoch in epochs
        for step in np.unique(np.linspace(0, epoch.steps - 1, each, dtype=int)).tolist()
    ]
