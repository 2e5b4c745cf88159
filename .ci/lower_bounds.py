"""Print the lower bounds in pyproject.toml as exact pins."""

import itertools
import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [group for name, group in project["optional-dependencies"].items() if name not in ("test", "dev")]
for requirement in itertools.chain(project["dependencies"], *extras):
    if not re.fullmatch(r"[\w.-]+>=[\d.]+", requirement):
        raise SystemExit(f"{requirement} has no plain lower bound to test. Write it as NAME>=VERSION.")
    print(requirement.replace(">=", "=="))
    if requirement.startswith("typer>="):  # transformers brings typer-slim, whose files replace typer's own
        print(requirement.replace("typer>=", "typer-slim=="))
