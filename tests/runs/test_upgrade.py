import json

import pytest
from support import ROOT

from fastimagenet.runs.run_folder import RunFolder, upgrade

RELEASED = {"format-1/run": {}, "format-2/held-out/run": {"released_net:build": {"files": "6fa840a73f895655"}}}


@pytest.mark.parametrize(("run", "code"), RELEASED.items())
def test_a_released_run_is_upgraded_in_memory_and_keeps_its_code_when_it_is_written_again(tmp_path, run, code):
    released = RunFolder(ROOT / "tests" / run)
    expected = {"holdout_by": "position", "left_out": 0, "code": None, "weights": {}, "earlier_code": code}
    assert released.read_raw_info().items() >= expected.items()
    info = released.read_info()
    info.starts.append({"epoch": 2})
    (again := RunFolder(tmp_path)).write_info(info)
    assert "earlier_code" not in json.loads(again.info_path.read_text())
    assert again.read_info().earlier_code == code


def test_a_run_with_a_record_has_no_earlier_code():
    written = {"format": 2, "holdout_by": "content", "left_out": 3, "code": {}, "weights": {}}
    written["starts"] = [{"process": "a"}, {}]
    assert upgrade(json.dumps(written).encode(), "run") == written
