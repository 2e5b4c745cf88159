"""An accuracy to reach."""

from dataclasses import dataclass

from fastimagenet.errors import UserError


@dataclass(frozen=True)
class Target:
    metric: str = "top5"
    percent: float = 93.0

    @classmethod
    def parse(cls, text: str) -> "Target":
        metric, _, number = text.lower().partition("=")
        try:
            target = cls(metric.strip().replace("-", "", 1), float(number.strip().removesuffix("%")))
            if target.metric in ("top1", "top5") and 0 < target.percent <= 100:
                return target
        except ValueError:
            pass
        raise UserError(f"{text!r} is not a target. Write it in percent, as top5=93 or top1=75.9.")

    def __str__(self) -> str:
        return f"{self.percent:g}% top-{self.metric[-1]}"
