"""The best accuracies of a run, and its time to a target."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastimagenet.errors import UserError
from fastimagenet.results.table import Row, read_table


@dataclass(frozen=True)
class Target:
    metric: str = "top5"
    percent: float = 93.0

    @classmethod
    def parse(cls, text: str) -> "Target":
        metric, _, number = text.lower().replace("-", "", 1).partition("=")
        try:
            target = cls(metric.strip(), float(number.strip().removesuffix("%")))
            if target.metric in ("top1", "top5") and 0 < target.percent <= 100:
                return target
        except ValueError:
            pass
        raise UserError(f"{text!r} is not a target. Write it in percent, as top5=93 or top1=75.9.")

    def __str__(self) -> str:
        return f"{self.percent:g}% top-{self.metric[-1]}"


@dataclass(frozen=True)
class Result:
    name: str
    rows: list[Row]

    @classmethod
    def read(cls, path: Path) -> "Result":
        table = path / "log.tsv" if path.is_dir() else path
        if not table.is_file():
            raise UserError(f"{table} does not exist. Give a run folder, a DAWNBench TSV or a console log.")
        return cls(table.resolve().parent.name if table.name == "log.tsv" else table.stem, read_table(table))

    def best(self, metric: str) -> float | None:
        return max((score for row in self.rows if (score := getattr(row, metric)) is not None), default=None)

    def first_to_reach(self, target: Target) -> Row | None:
        return next((row for row in self.rows if (getattr(row, target.metric) or 0) >= target.percent), None)

    def summary(self, target: Target) -> dict[str, Any]:
        reached = self.first_to_reach(target)
        return {
            "name": self.name,
            "epochs": len(self.rows),
            "best_top1": self.best("top1"),
            "best_top5": self.best("top5"),
            "hours_to_target": reached.hours if reached else None,
        }
