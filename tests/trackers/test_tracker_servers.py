"""What arrives at a tracker's server. Each test has a network of its own, with no way out."""

import json
import os
import platform
import sys

import pytest
from network import private_network
from support import metrics_of, run
from tracker_servers import wandb_server

SCRIPT = """
import os, sys
import mlflow.telemetry.utils
import fastimagenet as fi

mlflow.telemetry.utils.CONFIG_URL = os.environ["WANDB_BASE_URL"] + "/mlflow-telemetry"

class Talking(fi.Callback):
    def on_epoch(self, run, metrics):
        print("private output")

fi.train(sys.argv[1], sys.argv[2], "run", device="cpu", callbacks=[Talking()], wandb="tests", mlflow="tests")
"""


@pytest.fixture
def sent_by_a_script(store, recipe, tmp_path):
    """Trains in a git checkout. The W&B server that it returns also stands in for MLflow's telemetry."""
    (work := tmp_path / "private-folder").mkdir()
    (work / "private_script.py").write_text(SCRIPT)
    git = ("git", "-c", "user.name=private", "-c", "user.email=private@example.org")
    for words in (("init",), ("remote", "add", "origin", "/private.git"), ("add", "."), ("commit", "-mprivate")):
        run(*git, *words, cwd=work).ok()

    def train(**variables):
        # Not this process's variables, by which MLflow would know of the test and keep quiet.
        variables |= {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "OMP_NUM_THREADS")}
        variables |= {name: os.environ[name] for name in os.environ if name.startswith("NUMBA_")}
        with private_network(tmp_path), wandb_server() as server:
            variables |= {"HOME": str(tmp_path), "WANDB_BASE_URL": server.url, "WANDB_API_KEY": "0" * 40}
            run(sys.executable, "private_script.py", store, recipe, cwd=work, env=variables).ok()
        return server

    return train


@pytest.mark.lengthy
def test_only_the_metrics_and_the_recipe_leave_the_machine(sent_by_a_script, tmp_path):
    server = sent_by_a_script()
    paths = {each.path.rpartition("/")[2] for each in server.requests}
    assert paths == {"graphql", "file_stream", "config.yaml", "wandb-summary.json"}
    streamed = [json.loads(each.body).get("files", {}) for each in server.requests if "file_stream" in each.path]
    assert set().union(*streamed) == {"wandb-history.jsonl", "wandb-summary.json"}
    rows = [json.loads(row) for each in streamed for row in each.get("wandb-history.jsonl", {}).get("content", ())]
    expected = [record["top1"] for record in metrics_of(tmp_path / "private-folder/run", "epoch")]
    assert [row["val/top1"] for row in rows if "val/top1" in row] == pytest.approx(expected)

    asked = [json.loads(each.body).get("variables", {}) for each in server.requests if each.path == "/graphql"]
    assert {each.get(key) for each in asked for key in ("host", "commit", "repo")} == {None}
    everything = server.everything()
    assert "tiny:troubled" in everything
    for secret in ("private", str(tmp_path), sys.prefix, f'"{platform.node()}"'):
        assert secret not in everything
    assert (tmp_path / "private-folder/mlflow.db").exists()  # where a local run has always had it


@pytest.mark.slow
def test_the_libraries_own_variables_ask_for_more(sent_by_a_script):
    server = sent_by_a_script(WANDB_CONSOLE="wrap", WANDB_ERROR_REPORTING="true", MLFLOW_DISABLE_TELEMETRY="false")
    for sign in ("private output", "/otel/", "/mlflow-telemetry"):
        assert sign in server.everything(), {each.path for each in server.requests}
