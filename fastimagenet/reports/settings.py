"""Runs that differ only in their seeds, taken together and ranked by their mean final top-1."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, NamedTuple

from fastimagenet.reports.differences import SCORED, Keys, all_keys, differing_keys, without_paths
from fastimagenet.reports.result import Result
from fastimagenet.runs.metrics import Target

SIGNIFICANCE = 0.05


class Spread(NamedTuple):
    mean: float
    sd: float | None  # the sample's standard deviation, which one value does not have

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread | None":
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None) if values else None


def welch_p_value(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Return the two-sided p-value of Welch's t-test, or None if the samples show no spread to judge by."""
    import mpmath

    if min(len(first), len(second)) < 2:
        return None
    errors = [statistics.variance(each) / len(each) for each in (first, second)]
    if not (total := sum(errors)):
        return None
    freedom = 1 / ((errors[0] / total) ** 2 / (len(first) - 1) + (errors[1] / total) ** 2 / (len(second) - 1))
    t_squared = (statistics.fmean(first) - statistics.fmean(second)) ** 2 / total
    return float(mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t_squared), regularized=True))


_FIGURES: dict[str, Callable[[Result], float | None]] = {
    "final_top1": lambda run: run.final("top1"),
    "best_top1": lambda run: run.best("top1"),
    "final_top5": lambda run: run.final("top5"),
    "best_top5": lambda run: run.best("top5"),
    "hours": lambda run: run.rows[-1].hours,
}
# Accuracies can be compared only where these are equal, since they decide which images are scored.
_SCORED_ON = ("data", "holdout", "classes")


@dataclass(eq=False)
class Setting:
    recipe: Keys
    digests: Keys  # of the code, weights and pixels, which can differ under one recipe
    runs: list[Result] = field(default_factory=list)
    keys: Keys = field(default_factory=dict)  # those that differ among the report's settings
    number: int = 0
    rivals: list["Setting"] = field(default_factory=list, repr=False)  # all on the same images, the best first

    @property
    def counted(self) -> list[Result]:
        """The finished runs, one for each seed: a repeat would pass for a small spread."""
        finished = [run for run in self.runs if run.final("top1") is not None and not run.untimed]
        return list({run.seed: run for run in reversed(finished)}.values())[::-1]

    @property
    def diverged(self) -> int:
        return sum(bool(run.diverged) for run in self.runs)

    @property
    def sound(self) -> bool:
        """The mean of the seeds that survived would flatter a setting that diverges."""
        return bool(self.counted) and not self.diverged

    def values(self, figure: str) -> list[float]:
        return [value for run in self.counted if (value := _FIGURES[figure](run)) is not None]

    def spread(self, figure: str) -> Spread | None:
        return Spread.of(self.values(figure))

    def mean(self, figure: str = "final_top1") -> float:
        return spread.mean if (spread := self.spread(figure)) else 0.0

    def hours_to(self, target: Target) -> Spread | None:
        """Return None unless every seed reached the target."""
        hours = [row.hours for run in self.counted if (row := run.first_to_reach(target)) and row.hours is not None]
        return Spread.of(hours) if self.sound and len(hours) == len(self.counted) else None

    @property
    def difference(self) -> float | None:
        return self.mean() - self.rivals[0].mean() if self.sound else None

    @property
    def p_value(self) -> float | None:
        if not self.sound or self is self.rivals[0]:
            return None
        return welch_p_value(self.values("final_top1"), self.rivals[0].values("final_top1"))

    @property
    def verdict(self) -> str:
        if not self.sound:
            return "diverged" if self.diverged else "unfinished"
        if self is self.rivals[0]:
            return "best"
        if (p_value := self.p_value) is None:
            return "cannot tell"
        return "worse" if p_value < SIGNIFICANCE else "within noise"

    def summary(self, target: Target, best_trade_off: bool) -> dict[str, Any]:
        spreads = {name: self.spread(name) for name in _FIGURES} | {"hours_to_target": self.hours_to(target)}
        return {
            "number": self.number,
            "keys": self.keys,
            "seeds": [run.seed for run in self.counted],
            **{name: spread and spread._asdict() for name, spread in spreads.items()},
            "difference": self.difference,
            "p_value": self.p_value,
            "verdict": self.verdict,
            "best_trade_off": best_trade_off,
        }


def settings_of(results: Sequence[Result]) -> list[Setting]:
    """Group the runs whose recipes are known. Settings that are scored on the same images are together, best first."""
    settings: list[Setting] = []
    for result in results:
        if setup := result.setup:
            recipe = all_keys(setup.recipe) | {"data": setup.data, "continued from": setup.continued_from}
            by_content = without_paths(recipe, setup.digests)
            same = (
                each
                for each in settings
                if each.digests == setup.digests and without_paths(each.recipe, each.digests) == by_content
            )
            if not (setting := next(same, None)):
                settings.append(setting := Setting(recipe, setup.digests))
            setting.runs.append(result)
    groups: dict[str, list[Setting]] = {}
    # Another arch or source changes a digest too, so one is shown only where the recipes do not tell runs apart.
    twins = [(one.digests, other.digests) for one, other in combinations(settings, 2) if one.recipe == other.recipe]
    shown = {name for one, other in twins for name in one if one[name] != other[name]}
    described = [each.recipe | {name: each.digests[name] for name in sorted(shown)} for each in settings]
    for setting, keys in zip(settings, differing_keys(described), strict=True):
        setting.keys = keys
        setting.rivals = groups.setdefault(
            repr([*map(setting.recipe.get, _SCORED_ON), setting.digests.get(SCORED)]), []
        )
        setting.rivals.append(setting)
    for rivals in groups.values():
        rivals.sort(key=lambda each: (not each.sound, -each.mean()))
    ranked = [setting for rivals in groups.values() for setting in rivals]
    for number, setting in enumerate(ranked, 1):
        setting.number = number
    return ranked


def compared_settings(results: Sequence[Result]) -> list[Setting]:
    """Return no settings unless there are two runs to compare."""
    return settings_of(results) if sum(bool(result.setup) for result in results) > 1 else []


def summaries_by_run(results: Sequence[Result], target: Target) -> dict[str, dict[str, Any]]:
    summaries: dict[str, dict[str, Any]] = {}
    for rivals in rankings(settings_of(results)):
        front = best_trade_offs(rivals)
        for each in rivals:
            summaries |= dict.fromkeys((run.name for run in each.runs), each.summary(target, each in front))
    return summaries


def rankings(settings: Sequence[Setting]) -> list[list[Setting]]:
    return [setting.rivals for setting in settings if setting is setting.rivals[0]]


def best_trade_offs(rivals: Sequence[Setting]) -> list[Setting]:
    """Return, from the fastest, the settings that are more accurate than every faster one."""
    front: list[Setting] = []
    for setting in sorted((each for each in rivals if each.sound), key=lambda each: (each.mean("hours"), -each.mean())):
        if not front or setting.mean() > front[-1].mean():
            front.append(setting)
    return front
