import os
import runpy
from functools import partial
from unittest import mock

import pytest
from ranks import on_ranks
from support import ROOT, assert_same_run

import fastimagenet as fi

EXAMPLE = ROOT / "examples/distillation.py"


def run_example(*arguments):
    # The trouble is for the student. A teacher that had it at one start only would be another teacher.
    fi.load_model = mock.patch.dict(os.environ, TROUBLE="none:0:0")(fi.load_model)
    runpy.run_path(str(EXAMPLE))["main"](*map(str, arguments))


@pytest.mark.lengthy
def test_the_example_is_short_and_survives_a_kill_bit_for_bit_on_two_processes(store, recipe, tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 40
    fi.train(store, recipe, tmp_path / "teacher", device="cpu", seed=1)
    distil = partial(run_example, store, recipe, tmp_path / "teacher")
    on_cpu = {"CUDA_VISIBLE_DEVICES": ""}
    assert "% top-1" in on_ranks(2, before=partial(distil, tmp_path / "unbroken"), **on_cpu).ok().out
    assert on_ranks(2, before=partial(distil, tmp_path / "run"), TROUBLE="kill:1:21", **on_cpu).code == -9
    assert "Resuming at epoch" in on_ranks(2, before=partial(distil, tmp_path / "run"), **on_cpu).ok().err
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert '"divergence": ' in (tmp_path / "run/metrics.jsonl").read_text()
