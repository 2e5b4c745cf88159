"""Runs that differ only in their seeds, taken together and ranked by the mean of their final main measure."""

import statistics
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

from fastimagenet.reports.report import RunReport, measures_of, without_seed
from fastimagenet.runs.metrics import MEASURES, Measures, Target
from fastimagenet.utils.checksums import checksum_of

Keys = dict[str, Any]

SIGNIFICANCE = 0.05
_SCORES = [f"{which}_{metric}" for metric in MEASURES for which in ("final", "best")]
_SCORED = "scored images"
# Accuracies can be compared only where these are equal, since they decide which images are scored.
_SCORED_ON = ("data", "holdout", "classes")
# The keys of a setting that hold a path, each with its name in the record and that of its digest here.
_PATHS = {
    "pretrained": ("pretrained", "pretrained file"),
    "teacher": ("teacher", "teacher's file"),
    "continued from": ("continue_from", "lineage"),
}


class Spread(NamedTuple):
    mean: float
    sd: float | None  # the sample's standard deviation, which one value does not have

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread | None":
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None) if values else None


@dataclass(eq=False)
class Setting:
    """A table, or a run whose recipe is unknown, is a setting of its own, with a `name` and no keys."""

    recipe: Keys = field(default_factory=dict)
    digests: Keys = field(default_factory=dict)  # of the code, weights and pixels, which can differ under one recipe
    runs: list[RunReport] = field(default_factory=list)
    keys: Keys = field(default_factory=dict)  # those that differ among the report's settings
    number: int = 0  # from 1, and the same in every table and chart
    rivals: list["Setting"] = field(default_factory=list, repr=False)  # all on the same images, the best first

    @property
    def name(self) -> str | None:
        run = self.runs[0]
        return None if self.recipe else run.label if run.started else without_seed(run.label)

    @property
    def is_table(self) -> bool:
        return self.runs[0].is_table

    @property
    def _is_lone_table(self) -> bool:
        return self.is_table and self.rivals == [self]

    @cached_property
    def measures(self) -> Measures:
        """Rivals have the same."""
        return measures_of([run for each in self.rivals or [self] for run in each.runs])[0]

    @property
    def main_figure(self) -> str:
        """What it is ranked by: "final_top1" or "final_mean_ap"."""
        return f"final_{self.measures.main.key}"

    @cached_property
    def counted(self) -> list[RunReport]:
        """The finished runs, one for each seed: a repeat would pass for a small spread."""
        finished = [run for run in self.runs if run.rows and not run.unfinished]
        return list({run.seed: run for run in reversed(finished)}.values())[::-1]

    @property
    def diverged(self) -> int:
        return sum(bool(run.diverged) for run in self.runs)

    @cached_property
    def sound(self) -> bool:
        """The mean of the seeds that survived would flatter a setting that diverges."""
        return bool(self.values(self.main_figure)) and not self.diverged

    def values(self, figure: str) -> list[float]:
        """Return those of the counted runs. A figure is "hours", "images_seen", "final_top1", "best_f1" and so on."""
        return [value for run in self.counted if (value := _figure_of(run, figure)) is not None]

    def spread(self, figure: str) -> Spread | None:
        return Spread.of(self.values(figure))

    def mean(self, figure: str | None = None) -> float:
        """By default of the main figure. It is 0 if there are no values."""
        return statistics.fmean(self.values(figure or self.main_figure) or [0])

    def of_network(self, count: str) -> int | None:
        """Return "parameters", "multiply_adds" or the size that those were "counted_at", if any run recorded it."""
        counts = (getattr(run.setup, count) for run in self.runs if run.setup)
        return next((each for each in counts if each is not None), None)

    def hours_to(self, target: Target | None) -> Spread | None:
        """Return None unless every seed reached the target."""
        hours = [each for run in self.counted if (each := run.hours_to(target)) is not None]
        return Spread.of(hours) if self.sound and len(hours) == len(self.counted) else None

    @property
    def difference(self) -> float | None:
        return self.mean() - self.rivals[0].mean() if self.sound else None

    @property
    def p_value(self) -> float | None:
        if not self.sound or self is self.rivals[0]:
            return None
        return welch_p_value(self.values(self.main_figure), self.rivals[0].values(self.main_figure))

    @property
    def is_best_trade_off(self) -> bool:
        """Whether it is more accurate than every faster rival."""
        if self._is_lone_table:
            return False
        timed = [each for each in self.rivals if each.sound and each.values("hours")]
        by_speed = sorted(timed, key=lambda each: (each.mean("hours"), -each.mean()))
        return self in timed and all(self.mean() > each.mean() for each in by_speed[: by_speed.index(self)])

    @property
    def verdict(self) -> str:
        if self.diverged:
            return "diverged"
        if not self.counted:
            return "unfinished" if any(run.started for run in self.runs) else "not started"
        if self._is_lone_table:
            return "not ranked"
        if self.sound and self is self.rivals[0]:
            return "best"
        if (p_value := self.p_value) is None:
            return "cannot tell"
        return "worse" if p_value < SIGNIFICANCE else "within noise"

    def summary(self, target: Target | None) -> dict[str, Any]:
        spreads = {name: self.spread(name) for name in (*_SCORES, "hours")} | {"hours_to_target": self.hours_to(target)}
        return {
            "number": self.number,
            "keys": self.keys,
            "seeds": [run.seed for run in self.counted],
            **{name: spread and spread._asdict() for name, spread in spreads.items()},
            "difference": self.difference,
            "p_value": self.p_value,
            "verdict": self.verdict,
            "best_trade_off": self.is_best_trade_off,
        }


def settings_of(reports: Sequence[RunReport]) -> list[Setting]:
    """Put each run in a setting. Those that are scored on the same images are together, best first; tables are last."""
    settings = _grouped(reports)
    _find_keys([each for each in settings if each.recipe])
    groups: dict[tuple[str, ...], list[Setting]] = {}
    for setting in settings:
        images = _scored_images(setting)
        if not any(run.rows for run in setting.runs) and not setting.digests:  # no score, and so no ranking of its own
            images = next((known for known in groups if known[: len(images)] == images), images)
        setting.rivals = groups.setdefault(images, [])
        setting.rivals.append(setting)
    for rivals in groups.values():
        rivals[:] = sorted(rivals, key=lambda each: (not each.sound, -each.mean()))
    ranked = [setting for rivals in groups.values() for setting in rivals]
    for number, setting in enumerate(ranked, 1):
        setting.number = number
    return ranked


def are_compared(reports: Sequence[RunReport]) -> bool:
    """Whether there is a table of settings, which takes two run folders."""
    return sum(not report.is_table for report in reports) > 1


def rankings(settings: Sequence[Setting]) -> list[list[Setting]]:
    return [setting.rivals for setting in settings if setting is setting.rivals[0]]


def varied_keys(settings: Sequence[Setting]) -> list[str]:
    """Return the names in `keys`, which are the same for all settings that have any."""
    return list(dict.fromkeys(key for each in settings for key in each.keys))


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


def _figure_of(run: RunReport, figure: str) -> float | None:
    if figure == "hours":
        return run.rows[-1].hours
    if figure == "images_seen":
        return run.images_seen
    which, _, metric = figure.partition("_")
    return {"final": run.final, "best": run.best}[which](metric)


def _grouped(reports: Sequence[RunReport]) -> list[Setting]:
    settings: list[Setting] = []
    identities: list[tuple[Keys, Keys]] = []
    for report in reports:
        if report.setup:
            recipe = _recipe_of(report.setup.info)
            digests = _digests_of(report.setup.info)
            if (identity := (_without_paths(recipe, digests), digests)) not in identities:
                identities.append(identity)
                settings.append(Setting(recipe, digests))
            settings[identities.index(identity)].runs.append(report)
    by_folder = {without_seed(run.source): setting for setting in settings for run in setting.runs}
    for report in sorted((each for each in reports if not each.setup), key=lambda each: each.is_table):
        setting = Setting(_recipe_of(report.planned) if report.planned else {})
        if not report.started and setting.recipe:
            setting = next((each for each in settings if each.recipe == setting.recipe), setting)
        elif not report.started:
            setting = by_folder.setdefault(without_seed(report.source), setting)
        if not setting.runs:
            settings.append(setting)
        setting.runs.append(report)
    return settings


def _find_keys(settings: Sequence[Setting]) -> None:
    # Another arch or source changes a digest too, so one is shown only where the recipes do not tell runs apart.
    same_recipe = [(one.digests, two.digests) for one, two in combinations(settings, 2) if one.recipe == two.recipe]
    shown = sorted({name for one, two in same_recipe for name in one if one[name] != two[name]})
    described = [each.recipe | {name: each.digests.get(name) for name in shown} for each in settings]
    for setting, keys in zip(settings, _differing_keys(described), strict=True):
        setting.keys = keys


def _scored_images(setting: Setting) -> tuple[str, ...]:
    """Return what is equal for settings whose scores can be compared. One that has not started knows only a part."""
    run = setting.runs[0]
    if setting.recipe:
        known = (repr([*map(setting.recipe.get, _SCORED_ON)]),)
        return (*known, repr(setting.digests[_SCORED])) if setting.digests else known
    if run.is_table and not run.held_out:
        return "tables", run.measures.main.key
    return ("unknown", run.name) if run.rows else ()


def _recipe_of(inputs: dict[str, Any]) -> Keys:
    data = inputs.get("data_fingerprint", "")[:8] or None
    return _all_keys(inputs) | {"data": data, "continued from": inputs.get("continued_from")}


def _all_keys(inputs: dict[str, Any]) -> Keys:
    """Return a recipe's keys with their defaults. "phase" holds, for each phase key, a list of its values."""
    from fastimagenet.recipe.keys import FOLLOWS, PHASE_KEYS, TABLE_KEYS, TOP_KEYS, Phase
    from fastimagenet.recipe.recipe import Recipe
    from fastimagenet.recipe.written import as_plain

    keys = {key: as_plain(Recipe.model_fields[key].default) for key in TOP_KEYS} | tomllib.loads(inputs["recipe"])
    for table in TABLE_KEYS:
        if isinstance(keys[table], dict):
            keys |= {f"{table}.{name}": value for name, value in keys.pop(table).items()}
    carried = {key: field.default for key in PHASE_KEYS if not (field := Phase.model_fields[key]).is_required()}
    phases = []
    for own in keys["phase"]:
        carried |= own
        phases.append(dict(carried))
        if isinstance(carried["size"], list):
            carried["size"] = carried["size"][-1]
        for key, leader in FOLLOWS.items():
            phases[-1].setdefault(key, carried.get(leader, phases[-1][leader]))
    names = dict.fromkeys(name for phase in phases for name in phase)
    return keys | {"phase": {name: [phase.get(name) for phase in phases] for name in names}}


def _differing_keys(recipes: Sequence[Keys]) -> list[Keys]:
    """Return, for each of some `_all_keys`, the keys whose values are not the same in all."""
    columns = _phase_columns([recipe["phase"] for recipe in recipes])
    for name in dict.fromkeys(name for recipe in recipes for name in recipe if name != "phase"):
        columns[name] = [recipe.get(name) for recipe in recipes]
    columns = {name: values for name, values in columns.items() if _differ(values)}
    return [{name: values[index] for name, values in columns.items()} for index in range(len(recipes))]


def _phase_columns(recipes: Sequence[Mapping[str, list[Any]]]) -> dict[str, list[Any]]:
    from fastimagenet.recipe.keys import FOLLOWS

    totals = [sum(map(int, recipe["epochs"])) for recipe in recipes]
    columns: dict[str, list[Any]] = {"epochs": list(totals), "phases": [len(recipe["epochs"]) for recipe in recipes]}
    for name in dict.fromkeys(name for recipe in recipes for name in recipe):
        lists = [recipe.get(name, [None]) for recipe in recipes]
        if name in FOLLOWS and all(recipe[name] == recipe[FOLLOWS[name]] for recipe in recipes):
            continue
        if name == "epochs":  # stretching a recipe changes every phase, and the total says so
            if len({(total, *each) for total, each in zip(totals, lists, strict=True)}) > len(set(totals)):
                columns["epochs by phase"] = lists
        elif not any(map(_differ, lists)):
            columns[name] = [each[0] for each in lists]
        elif _differ(lists, len):
            columns[f"{name} by phase"] = [each if _differ(each) else each[0] for each in lists]
        else:
            for number, values in enumerate(zip(*lists, strict=True), 1):
                columns[f"phase.{number}.{name}"] = list(values)
    return columns


def _differ(values: Sequence[Any], measure: Callable[[Any], Any] = lambda value: value) -> bool:
    return any(measure(value) != measure(values[0]) for value in values)


def _digests_of(inputs: dict[str, Any]) -> Keys:
    """Return digests of what the recipe only names, but for initial weights, which come with the seed."""
    weights = dict(inputs["weights"])
    code = {
        name: [each["files"] or each["parts"], each["loaded_weights"]] for name, each in (inputs["code"] or {}).items()
    }
    if "earlier_code" in inputs:  # it stays with that version's other seeds, whatever it has recorded since
        weights = {}
        code = inputs["earlier_code"]
    files = {name: weights.pop(role, None) for role, name in _PATHS.values()}
    scored = [f"by {inputs['holdout_by']}"] * (inputs["holdout_by"] != "position")
    scored += [inputs["scored"]] if inputs["left_out"] else []
    digests = {
        "code": checksum_of([code, [each["digest"] for each in weights.values()]]),
        "stored pixels": checksum_of(inputs.get("sources")),
        _SCORED: checksum_of(scored) if scored else None,
        **{name: file and file["digest"][:8] for name, file in files.items()},
    }
    if (parent := files["lineage"]) and (theirs := parent["inputs"]):
        # Runs that go on from the seeds of one setting are seeds of one setting. Branches of one checkpoint are not.
        their_digests = _digests_of(theirs)
        keys = _without_paths(_all_keys(theirs) | {"continued from": theirs["continued_from"]}, their_digests)
        branch = [theirs["seed"], inputs["seed"]] if theirs["seed"] != inputs["seed"] else []
        digests["lineage"] = checksum_of([keys, theirs["data_fingerprint"], their_digests, parent["place"], branch])
    return digests


def _without_paths(keys: Keys, digests: Keys) -> Keys:
    """Weights are known by their content, wherever they lie."""
    return keys | {key: None for key, (_, name) in _PATHS.items() if digests[name]}
