"""Copies of a run over ssh, and its trackers there."""

import io
import json
import shutil
import sqlite3
import tarfile
from contextlib import closing

import pytest
import tomli_w
from network import HUB_ADDRESS, private_network
from support import FASTIMAGENET, files_of, metrics_of, run
from tracker_servers import mlflow_server

from fastimagenet.errors import TransientError
from fastimagenet.launchers.node_requests import receive_run, send_run
from fastimagenet.launchers.ssh_launcher import RunCopies
from fastimagenet.runs.run_folder import RunFolder, record_divergence

TRACKER_FILES = ("tensorboard/events.out.tfevents.1.node-1.x", "wandb/offline-run-20270101_101010-a1/run-a1.wandb")


class FolderHost:
    """A host whose copy of the run is the folder `root`."""

    def __init__(self, root):
        self.root, self.name = root, root.name

    def send_run(self, root, _):
        receive_run(self.root, packed(root))

    def fetch_run(self, _, root):
        receive_run(root, packed(self.root))


def packed(root):
    send_run(root, stream := io.BytesIO())
    return io.BytesIO(stream.getvalue())


def statuses(*roots):
    def status(folder):
        info = folder.read_info()
        return {"identity": info and info.identity(), "progress": info and folder.progress()}

    return {FolderHost(root): status(RunFolder(root)) for root in roots}


@pytest.fixture
def stopped(quick_train, tmp_path):
    quick_train("stopped")
    root = tmp_path / "stopped"
    (root / "model.safetensors").unlink()
    for name in TRACKER_FILES:
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(name)
    return root


def test_a_divergence_comes_back_and_goes_with_the_next_start(stopped, tmp_path):
    copies = RunCopies(str(here := tmp_path / "here"), "")
    copies.copy_back(statuses(stopped), 0)
    record_divergence(stopped, 4, "before the next checkpoint")
    copies.copy_back(statuses(stopped), 0)
    assert files_of(here) == files_of(stopped)

    info = RunFolder(stopped).read_info()
    info.starts.append(info.starts[-1])
    RunFolder(stopped).write_info(info)
    copies.copy_back(statuses(stopped), 0)
    assert files_of(here) == files_of(stopped) and not (here / "diverged.json").exists()


def test_a_new_first_host_gets_the_whole_run_from_the_others(stopped, tmp_path):
    RunCopies(str(tmp_path / "here"), "").send_if_ahead(statuses(tmp_path / "new", stopped))
    assert files_of(tmp_path / "new") == files_of(stopped)


def test_a_copy_that_breaks_between_two_files_changes_nothing(stopped, tmp_path):
    with tarfile.open(fileobj=packed(stopped)) as archive:
        last = archive.getmembers()[-1].offset
    with pytest.raises(TransientError, match="broke off"):
        receive_run(tmp_path / "here", io.BytesIO(packed(stopped).read(last)))
    assert files_of(tmp_path / "here") == {}


def test_the_users_own_files_are_not_copied(stopped, tmp_path):
    whole = files_of(stopped)
    for name in ("notes.txt", "tensorboard/notes.txt", "checkpoints/mine.safetensors", "wandb/debug.log"):
        (stopped / name).touch()
    receive_run(tmp_path / "here", packed(stopped))
    assert files_of(tmp_path / "here") == whole


def test_a_database_is_copied_with_all_that_was_committed_or_else_as_it_is(tmp_path):
    (root := tmp_path / "run").mkdir()
    with closing(sqlite3.connect(root / "mlflow.db")) as writer:
        writer.executescript("pragma journal_mode = wal; create table points (step); insert into points values (1);")
        writer.execute("insert into points values (2)")
        receive_run(tmp_path / "here", packed(root))
    with closing(sqlite3.connect(tmp_path / "here/mlflow.db")) as reader:
        assert reader.execute("select step from points").fetchall() == [(1,)]
    (root / "mlflow.db").write_text("damaged" * 100)
    receive_run(tmp_path / "there", packed(root))
    assert files_of(tmp_path / "there") == files_of(root)


@pytest.fixture
def network(tmp_path, store):
    with private_network(tmp_path) as network:
        (tmp_path / "laptop").mkdir()
        for _ in range(2):
            machine = network.add_machine()
            shutil.copytree(store, machine.disk / "data")
            machine.boot()
        yield network


def launch(network, recipe, out, *more, **variables):
    laptop = network.root / "laptop"
    (laptop / "cluster.toml").write_text(tomli_w.dumps(network.cluster_keys(env=variables)))
    words = ("launch", "cluster", "cluster.toml", "data", "--schedule", recipe, "--out", out, *more)
    return run(*FASTIMAGENET, *words, cwd=laptop)


@pytest.mark.lengthy
def test_a_run_that_diverges_over_ssh_tells_the_launcher_and_mlflows_server(network, recipe, cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("no_proxy", "*")
    import mlflow

    with mlflow_server(network.root, HUB_ADDRESS) as server:
        options = ("--set=phase.3.lr=1e12", "--mlflow=tests", "--tensorboard")
        outcome = launch(network, recipe, "run", *options, MLFLOW_TRACKING_URI=server.url)
        assert outcome.code and "Stopped in epoch 3" in outcome.err, outcome.err
        requests, everything = list(server.requests), server.everything()
        client = mlflow.MlflowClient(server.url)
        (tracked,) = client.search_runs([client.get_experiment_by_name("tests").experiment_id])
        top1 = [each.value for each in client.get_metric_history(tracked.info.run_id, "val/top1")]

    copy = network.root / "laptop/run"
    assert files_of(copy) == files_of(network.machines[0].disk / "run")
    assert cli("report", copy, "--json").json()[0]["diverged"]["epoch"] == 3
    assert tracked.info.status == "FAILED"
    assert top1 == [record["top1"] for record in metrics_of(copy, "epoch")] and len(top1) == 3
    assert tracked.data.params["arch"] == "tiny:troubled"
    assert tracked.data.tags.keys() == {"fastimagenet_run_id", "mlflow.runName"}
    assert tracked.info.user_id == "unknown"
    posted = {each.path.rpartition("/")[2] for each in requests if each.body}
    assert posted == {"create", "search", "log-batch", "set-tag", "update"}
    assert not any(json.loads(each.body).get("tags") for each in requests if each.path.endswith("log-batch"))
    for secret in ("node1", "node2", "root", str(network.root)):
        assert secret not in everything


@pytest.mark.slow
def test_every_host_keeps_the_trackers_local_files_and_they_come_back(network, recipe):
    out = "100%41 of a run?"
    launch(network, recipe, out, "--mlflow=tests", "--wandb=tests", WANDB_MODE="offline").ok()
    for folder in (network.root / "laptop", *(machine.disk for machine in network.machines)):
        with closing(sqlite3.connect(folder / out / "mlflow.db")) as database:
            assert database.execute("select status from runs").fetchall() == [("FINISHED",)]
            assert database.execute("select count(*) from metrics where key = 'val/top1'").fetchone() == (4,)
        (offline,) = (folder / out).glob("wandb/offline-run-*/*.wandb")
        assert b"val/top1" in offline.read_bytes()
