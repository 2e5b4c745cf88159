"""Helpers that tests share."""

import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fastimagenet.reports.report import read_results

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("FASTIMAGENET_TEST_DATA", ROOT.parent / "shared" / "data"))
FASTIMAGENET = [sys.executable, "-m", "fastimagenet"]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.err
        return self

    def json(self):
        return json.loads(self.ok().out)

    def refused(self, *phrases):
        """Asserts one clear error that has all of `phrases`."""
        assert self.code != 0
        assert "Traceback" not in self.err, self.err
        assert self.err.count("Error: ") == 1, self.err
        for phrase in phrases:
            assert str(phrase) in self.err.partition("Error: ")[2], self.err


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    return Outcome(done.returncode, done.stdout, done.stderr)


def start(*command, **options):
    words = [str(word) for word in command]
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def stub_commands(folder, scripts):
    """Writes each shell script as a command in `folder`, for PATH. Each call is noted in the file `calls` there."""
    folder.mkdir(exist_ok=True)
    for name, script in scripts.items():
        (folder / name).write_text(f'#!/bin/sh\necho {name} "$@" >> "{folder}/calls"\n{script}\n')
        (folder / name).chmod(0o755)
    return folder


def wait_until(condition, seconds=120, pause=0.01):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


def _reader_in_the_manual():
    examples = (ROOT / "docs/reference/formats.md").read_text().split("```python\n")
    exec(next(each for each in examples if "def read_blocks" in each).partition("```")[0], names := {})
    return names["read_blocks"]


read_blocks = _reader_in_the_manual()


def stored_pixels(column, position):
    """A stored image as Pillow or the manual's reader decodes it."""
    record = column.index[position]
    if column.encoding == "raw":
        return column[position].reshape(record["height"], record["width"], 3)
    if column.encoding == "blocks":
        return read_blocks(column[position], int(record["height"]), int(record["width"]))
    return np.asarray(Image.open(io.BytesIO(column[position].tobytes())).convert("RGB"))


def difference(first, second):
    """Absolute differences in grey levels."""
    first, second = np.asarray(first, float), np.asarray(second, float)
    assert first.shape == second.shape
    return np.abs(first - second)


def files_of(folder):
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def assert_same_run(run, expected):
    """The same weights bit for bit, and the same table with each epoch once."""

    def table(folder):
        return [line.split("\t")[:1] + line.split("\t")[2:] for line in (folder / "log.tsv").read_text().splitlines()]

    assert (run / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    assert table(run) == table(expected)


def checkpoints_in(run):
    return sorted(path.name for path in run.glob("checkpoints/*.safetensors"))


def rows_of(run):
    (result,) = read_results(run)
    return result.rows


def metrics_of(run, kind):
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if record["kind"] == kind]
