"""The trackers, with W&B offline and MLflow on a local store. Nothing here uses a network."""

import json
import logging
import os
import shutil
import signal
import struct
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import aws
import pytest
from made_runs import event_points
from ranks import on_ranks

import fastimagenet as fi
from fastimagenet import trackers
from fastimagenet.errors import StoppedError, UserError
from fastimagenet.reports.scalars import has_scalars, scalars_of
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.trackers import TensorBoard

RECIPE = (
    'arch = "tiny:troubled"\nranks = 2\nprecision = "fp32"\n[[phase]]\nepochs = 3\nsize = 16\nbatch = 16\nlr = 0.1\n'
)
ALL = {"tensorboard": True, "wandb": "tests", "mlflow": "tests"}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    home = tmp_path_factory.mktemp("trackers")
    variables = {f"WANDB_{name}_DIR": str(home) for name in ("CONFIG", "CACHE", "DATA")} | {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DIR": str(home),
        "WANDB_CONSOLE": "off",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_META": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield variables
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


@pytest.fixture
def train(settings, store, tmp_path, monkeypatch, caplog):
    """Trains three epochs of four steps, of 32 images each, into `run`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("fastimagenet"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("fastimagenet"), "propagate", False)
    (tmp_path / "tiny.toml").write_text(RECIPE)
    return lambda **options: fi.train(store, "tiny.toml", "run", device="cpu", log_every=1, seed=7, **options)


class Trouble(fi.Callback):
    def __init__(self, hook, step, stop=False):
        def strike(run, *_):
            if run.step == step and stop:
                os.kill(os.getpid(), signal.SIGTERM)
            elif run.step == step:
                raise ZeroDivisionError

        setattr(self, hook, strike)


def with_default_stores_and_a_slow_close():
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_")) and name != "WANDB_MODE"]:
        del os.environ[name]
    close = TensorBoard.close

    def slowly(self, outcome):
        time.sleep(3 * (outcome == "interrupted"))  # the other rank has nothing to close, and must not exit meanwhile
        close(self, outcome)

    TensorBoard.close = slowly


def run_id(tmp_path):
    return RunFolder(tmp_path / "run").read_info().run_id()


def logged_points(tmp_path):
    """What every tracker should hold, by metrics.jsonl."""
    points = defaultdict(list)
    for record in filter(has_scalars, RunFolder(tmp_path / "run").read_metrics()):
        for tag, value in scalars_of(record).items():
            points[tag].append((record["images_seen"], value))
    return points


def assert_complete(found, expected):
    """Each point once. Only timings may differ, since a resume measures them again."""
    assert found.keys() == expected.keys()
    for tag, points in expected.items():
        assert [step for step, _ in found[tag]] == [step for step, _ in points], tag
        if tag.startswith(("train/", "val/")):
            assert [value for _, value in found[tag]] == pytest.approx([value for _, value in points]), tag


def mlflow_run(run_id, address=None):
    import mlflow

    client = mlflow.MlflowClient(address)
    experiments = [each.experiment_id for each in client.search_experiments()]
    (run,) = client.search_runs(experiments, f"tags.fastimagenet_run_id = '{run_id}'")
    histories = {tag: client.get_metric_history(run.info.run_id, tag) for tag in run.data.metrics}
    points = {tag: sorted((each.step, each.value) for each in history) for tag, history in histories.items()}
    info = run.info
    return SimpleNamespace(
        id=info.run_id, status=info.status, parameters=run.data.params, points=points, name=info.run_name
    )


def wandb_starts(settings, run_id):
    """What each offline start of a run holds. Its file is a LevelDB log of protocol buffers, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    def items(listed):
        return {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in listed}

    starts, files = [], Path(settings["WANDB_DIR"]).glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    for path in sorted(files, key=lambda path: (os.path.getmtime(path), path)):
        content, place, message = path.read_bytes(), 7, b""
        start = SimpleNamespace(config={}, points=defaultdict(list), exit_code=None, axes={})
        while place + 7 <= len(content):
            if (left := -place % 32768) < 7:
                place += left
            _, length, part = struct.unpack_from("<IHB", content, place)
            message, place = message + content[place + 7 : place + 7 + length], place + 7 + length
            if part in (1, 4):  # a whole message, or its last part
                record, message = Record.FromString(message), b""
                start.config |= items(record.config.update)
                start.axes[record.metric.name] = record.metric.step_metric
                start.exit_code = record.exit.exit_code if record.HasField("exit") else start.exit_code
                row = items(record.history.item)
                for tag in (tag for tag in row if "/" in tag):
                    start.points[tag].append((row.get("images_seen", row.get("global_step")), row[tag]))
        starts.append(start)
    return starts


@pytest.mark.lengthy
def test_all_trackers_get_the_same_names_and_numbers(train, settings, tmp_path):
    def objective(network, batch):
        loss = network(batch.images).float().log_softmax(1)[:, 0].mean().neg()
        return {"loss": loss, "<b>half</b> $": loss / 2, "learning_rate": 3 * loss}

    class Adding(fi.Callback):
        def on_epoch(self, run, metrics):
            metrics |= {"recall": {"cat": 0.5, "../dog": 1}, "note": "text", "nothing": float("nan")}

    train(objective=objective, callbacks=[Adding()], **ALL)
    expected = logged_points(tmp_path)
    assert expected.keys() >= {
        *("train/loss", "train/gradient_norm", "val/top1", "val/loss", "val/mean_per_class", "seconds/save"),
        *("train/_b_half_/b___", "train/learning_rate_", "epoch/recall/cat", "epoch/recall/__/dog"),
    }
    assert expected["train/learning_rate"] == [(32 * step, pytest.approx(0.1)) for step in range(1, 13)]
    (wandb,), mlflow = wandb_starts(settings, run_id(tmp_path)), mlflow_run(run_id(tmp_path))
    for points in (wandb.points, mlflow.points, event_points(tmp_path / "run/tensorboard")):
        assert_complete(points, expected)
    assert (wandb.exit_code, mlflow.status, mlflow.name) == (0, "FINISHED", "run")
    assert (wandb.config["seed"], wandb.config["phase"]["1"]["batch"]) == (7, 16)
    assert {wandb.axes[tag] for tag in expected} == {"images_seen"}
    assert mlflow.parameters.items() >= {"seed": "7", "arch": "tiny:troubled", "phase.1.batch": "16"}.items()


@pytest.mark.lengthy
def test_one_tracked_run_through_a_failure_and_an_interruption(train, settings, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(callbacks=[Trouble("on_step", 7)], **ALL)  # steps 5 and 6 are logged, and will be done again
    assert mlflow_run(run_id(tmp_path)).status == "FAILED"
    with pytest.raises(StoppedError):
        train(callbacks=[Trouble("on_step", 8, stop=True)], **ALL)  # between an epoch's last step and its validation
    assert mlflow_run(run_id(tmp_path)).status == "KILLED"
    train(**ALL)
    mlflow, expected = mlflow_run(run_id(tmp_path)), logged_points(tmp_path)
    assert mlflow.status == "FINISHED"
    assert_complete(mlflow.points, expected)
    assert_complete(event_points(tmp_path / "run/tensorboard"), expected)
    starts = wandb_starts(settings, run_id(tmp_path))
    assert [start.exit_code for start in starts] == [1, 255, 0]
    assert {point for start in starts for point in start.points["train/loss"]} == set(expected["train/loss"])


def test_runs_that_the_script_opened_are_used_and_left_open(train, settings, tmp_path):
    import mlflow
    import wandb

    with wandb.init(config={"seed": "mine"}) as theirs, mlflow.start_run() as active:
        mlflow.log_param("seed", "mine")
        with pytest.raises(ZeroDivisionError):
            train(callbacks=[Trouble("on_step", 7)], wandb="other", mlflow="other")
        train(wandb="other", mlflow="other")
        assert wandb.run is theirs and mlflow.get_run(active.info.run_id).info.status == "RUNNING"
    (start,), tracked = wandb_starts(settings, theirs.id), mlflow_run(run_id(tmp_path))
    assert_complete(start.points, logged_points(tmp_path))
    assert_complete(tracked.points, logged_points(tmp_path))
    assert tracked.parameters["seed"] == start.config.get("seed", "mine") == "mine" and start.config["ranks"] == 2
    assert mlflow.get_experiment_by_name("other") is None


@pytest.mark.slow  # W&B waits 10 s for further events
def test_wandb_syncs_our_tensorboard_events(train, settings, tmp_path):
    import wandb

    with wandb.init(sync_tensorboard=True) as theirs:
        train(tensorboard=True)
    wandb.tensorboard.unpatch()
    (start,) = wandb_starts(settings, theirs.id)
    assert_complete(start.points, logged_points(tmp_path))


def test_a_resume_makes_up_for_events_that_a_kill_lost(train, tmp_path, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        train(callbacks=[Trouble("on_step", 11)], tensorboard=True)
    (killed,) = (tmp_path / "run/tensorboard").iterdir()
    shutil.copytree(tmp_path / "run", tmp_path / "whole")
    killed.write_bytes(killed.read_bytes()[: killed.stat().st_size // 2])
    train(tensorboard=True)
    assert_complete(event_points(tmp_path / "run/tensorboard"), logged_points(tmp_path))

    # In a longer run most points are too old to be written again.
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "whole").rename(tmp_path / "run")
    monkeypatch.setattr("fastimagenet.trackers.FLUSH_SECONDS", 0)
    train(tensorboard=True)
    assert_complete(event_points(tmp_path / "run/tensorboard"), logged_points(tmp_path))
    assert event_points(max((tmp_path / "run/tensorboard").iterdir()))["train/loss"][0][0] == 8 * 32


def test_a_tracker_that_fails_for_a_while_gets_everything_later(train, tmp_path, monkeypatch, caplog):
    working, failed, send = threading.Event(), threading.Event(), TensorBoard.send

    def unreliable(self, point):
        if not working.is_set():
            failed.set()
            raise ConnectionError("it is down")
        send(self, point)

    class Mending(fi.Callback):
        def on_validation(self, run, score):
            assert failed.wait(30)
            working.set()

    monkeypatch.setattr(TensorBoard, "send", unreliable)
    train(callbacks=[Mending()], tensorboard=True)
    assert caplog.text.count("Logging to TensorBoard failed: it is down.") == 1
    assert_complete(event_points(tmp_path / "run/tensorboard"), logged_points(tmp_path))


def test_a_tracker_that_hangs_does_not_hold_the_run(train, monkeypatch, caplog):
    released = threading.Event()
    monkeypatch.setattr(TensorBoard, "send", lambda *_: released.wait())
    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 0.01)
    assert len(train(tensorboard=True).history) == 3
    released.set()
    assert "TensorBoard may lack the last metrics" in caplog.text


def test_what_cannot_log_is_refused_before_the_run(train, tmp_path, monkeypatch):
    import mlflow
    import wandb

    def refused(phrase, **options):
        with pytest.raises(UserError, match=phrase):
            train(**options)
        assert not (tmp_path / "run").exists()

    refused("empty name", mlflow=" ")
    refused("Invalid project name", wandb="a/b")
    mlflow.delete_experiment(mlflow.create_experiment("gone"))
    refused("has been deleted", mlflow="gone")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown-scheme:store")
    refused("Check MLFLOW_TRACKING_URI", mlflow="tests")
    monkeypatch.setattr(wandb, "setup", lambda: SimpleNamespace(settings=SimpleNamespace(mode="online")))
    monkeypatch.setattr(wandb, "login", lambda prompt: False)
    refused("wandb login", wandb="tests")
    for name in ("wandb", "mlflow"):
        monkeypatch.setitem(sys.modules, name, None)
        refused(rf"fastimagenet\[{name}\]", **{name: "tests"})


def fetch_run(bucket, folder):
    for each in bucket.objects.filter(Prefix="run/"):
        (folder / each.key).parent.mkdir(parents=True, exist_ok=True)
        (folder / each.key).write_bytes(aws.download(bucket, each.key))
    return mlflow_run(run_id(folder), f"sqlite:///{folder}/run/mlflow.db")


@pytest.mark.lengthy
def test_the_local_files_of_a_run_on_s3_outlive_its_machines(train, settings, bucket, store, tmp_path):
    command = ["train", store, "--schedule", tmp_path / "tiny.toml", "--out", "s3://mine/run", "--device=cpu"]
    command += ["--log-every=1", "--tensorboard", "--wandb=tests", "--mlflow=tests"]

    def on_a_new_machine(**variables):
        (home := tmp_path / "100%41 of a machine?").mkdir()
        variables |= {"HOME": home, "FASTIMAGENET_SCRATCH": home, "WANDB_MODE": "offline"}
        outcome = on_ranks(2, *command, before=with_default_stores_and_a_slow_close, **variables)
        shutil.rmtree(home)
        return outcome

    assert on_a_new_machine(TROUBLE="SIGTERM:0:5").code == 75
    stopped = fetch_run(bucket, tmp_path / "stopped")
    assert stopped.status == "KILLED"
    assert "wandb sync" not in on_a_new_machine().ok().err  # it would name a folder that is gone
    finished, expected = fetch_run(bucket, tmp_path), logged_points(tmp_path)
    assert (finished.status, finished.id) == ("FINISHED", stopped.id)
    assert_complete(finished.points, expected)
    assert_complete(event_points(tmp_path / "run/tensorboard"), expected)
    starts = wandb_starts({"WANDB_DIR": tmp_path / "run"}, run_id(tmp_path))
    assert [start.exit_code for start in starts] == [255, 0]
    assert [point for start in starts for point in start.points["train/loss"]] == expected["train/loss"]


@pytest.mark.slow
def test_one_process_resumes_a_run_on_s3_with_its_database(train, bucket, store, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with pytest.raises(ZeroDivisionError):
        fi.train(store, "tiny.toml", "s3://mine/run", device="cpu", mlflow="tests", callbacks=[Trouble("on_step", 7)])
    assert fetch_run(bucket, tmp_path / "failed").status == "FAILED"
    fi.train(store, "tiny.toml", "s3://mine/run", device="cpu", mlflow="tests")
    assert_complete(fetch_run(bucket, tmp_path).points, logged_points(tmp_path))


def test_offline_wandb_that_joins_at_a_resume_gets_the_earlier_metrics(train, settings, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(callbacks=[Trouble("on_step", 7)])
    train(wandb="tests")
    (start,) = wandb_starts(settings, run_id(tmp_path))
    assert_complete(start.points, logged_points(tmp_path))


@pytest.mark.slow
def test_two_ranks_that_are_killed_make_one_tracked_run(train, settings, store, tmp_path):
    command = ["train", store, "--schedule", tmp_path / "tiny.toml", "--out", tmp_path / "run", "--device=cpu"]
    command += ["--log-every=1", "--tensorboard", "--wandb=tests", "--mlflow=tests"]
    variables = settings | {"HOME": tmp_path, "WANDB_SERVICE": ""}  # not the service of this process
    assert on_ranks(2, *command, **variables, TROUBLE="kill:0:10").code
    on_ranks(2, *command, **variables).ok()
    mlflow, expected = mlflow_run(run_id(tmp_path)), logged_points(tmp_path)
    assert mlflow.status == "FINISHED" and len(wandb_starts(settings, run_id(tmp_path))) == 2
    assert_complete(mlflow.points, expected)
    assert_complete(event_points(tmp_path / "run/tensorboard"), expected)
