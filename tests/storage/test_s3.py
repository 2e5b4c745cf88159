"""DATA and RUN on S3, against moto."""

import threading

import aws
import pytest
from ranks import on_ranks
from support import files_of

import fastimagenet as fi
from fastimagenet import UserError
from fastimagenet.data.store import staging
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.verify import verify
from fastimagenet.errors import LostPeerError
from fastimagenet.runs import mirror
from fastimagenet.runs.mirror import Mirror
from fastimagenet.storage.s3 import S3Prefix

SIZES = {"train": [32], "val": [16]}


@pytest.fixture
def data(bucket, store):
    return aws.upload(bucket, store, "my $data")


@pytest.fixture
def parts_read(monkeypatch):
    """The parts that staging has asked for. Putting None in it makes the fifth fail."""
    read, asked = S3Prefix.read_part, []

    def counting(self, name, start, stop):
        asked.append((name, start))
        if None in asked and name == "train/32.data" and 40_000 <= start < 50_000:
            raise UserError("the network is down")
        return read(self, name, start, stop)

    monkeypatch.setattr(S3Prefix, "read_part", counting)
    monkeypatch.setattr(staging, "PART_BYTES", 10_000)
    return asked


def stage(data, sizes=SIZES):
    return staging.stage(data, staging.describe_store(data).manifest, sizes)


def test_only_the_sizes_asked_for_are_staged_and_only_once(data, store, parts_read):
    racers = [threading.Thread(target=stage, args=(data,)) for _ in range(3)]
    for racer in racers:
        racer.start()
    root = stage(data)
    for racer in racers:
        racer.join()
    assert len(parts_read) == len(set(parts_read)) > 10
    assert sorted(path.name for path in root.glob("*/*.data")) == ["16.data", "32.data", "catalog.data", "catalog.data"]
    assert (verify(Store(root)), Store(root).fingerprint) == ([], Store(store).fingerprint)
    everything = dict.fromkeys(SIZES, Store(store).sizes)
    assert files_of(stage(data, everything)) == files_of(store)
    assert len(parts_read) == len(set(parts_read))


def test_staging_that_breaks_off_fetches_only_what_is_lacking(data, parts_read, tmp_path):
    parts_read.append(None)
    with pytest.raises(UserError, match="network is down"):
        stage(data)
    assert 32 not in Store(next(tmp_path.glob("scratch/stores/*/*"))).sizes
    parts_read.clear()
    assert verify(Store(stage(data))) == []
    assert 40_000 <= min(start for name, start in parts_read if name == "train/32.data") < 50_000


@pytest.mark.parametrize("name", ["store.json", "train/32.index", "val/labels.bin"])
def test_a_damaged_file_in_the_staged_copy_is_fetched_again(data, name):
    whole = files_of(root := stage(data))
    (root / name).write_bytes(bytes(len(whole[name])))
    assert files_of(stage(data)) == whole


@pytest.mark.parametrize("name", ["train/32.data", "train/32.index", "val/labels.bin"])
def test_a_damaged_object_is_named(data, bucket, store, name):
    content = (store / name).read_bytes()
    bucket.put_object(Key=f"my $data/{name}", Body=content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(UserError, match=f"{name} is missing or fails its checksum"):
        stage(data)


@pytest.mark.lengthy
def test_a_run_on_s3_stops_resumes_elsewhere_and_is_read_back(cli, data, bucket, store, recipe, tmp_path):
    command = ("train", "--schedule", recipe, "--device", "cpu", "--out")
    assert on_ranks(2, *command, "s3://mine/run", data, TROUBLE="SIGTERM:0:10").code == 75
    again = on_ranks(2, *command, "s3://mine/run/", data, FASTIMAGENET_SCRATCH=tmp_path / "another machine").ok()
    assert "Resuming at epoch 1, step 2" in again.err
    on_ranks(2, *command, tmp_path / "local", store).ok()
    uploaded = {
        each.key.removeprefix("run/"): aws.download(bucket, each.key) for each in bucket.objects.filter(Prefix="run/")
    }
    assert uploaded.keys() == files_of(tmp_path / "local").keys()
    assert uploaded["model.safetensors"] == (tmp_path / "local/model.safetensors").read_bytes()
    for secret in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        assert aws.environment("")[secret].encode() not in b"".join([*uploaded.values(), again.err.encode()])

    assert "already finished" in cli(*command, "s3://mine/run", data).ok().err
    cli(*command, "s3://mine/run", data, "--seed", 1).refused("s3://mine/run holds a run with a different seed")
    summary = cli("report", "s3://mine/run", "--json").json()[0]
    assert (summary["name"], summary["epochs"]) == ("run", 4)
    scores = [
        cli("evaluate", images, "--weights", run, "--arch", "tiny:resnet", "--json").json()
        for images, run in ((data, "s3://mine/run"), (store, tmp_path / "local"))
    ]
    assert scores[0] == scores[1]


def test_two_jobs_cannot_write_one_run_but_a_dead_one_is_succeeded(bucket, monkeypatch):
    monkeypatch.setattr(mirror, "RENEW_SECONDS", 0.1)
    with Mirror("s3://mine/run") as first:
        with pytest.raises(UserError, match="Another job is writing s3://mine/run"):
            Mirror("s3://mine/run").__enter__()
        first.push()
        bucket.put_object(Key="run/lease", Body=aws.download(bucket, "run/lease") + b"!")  # as if a reply were lost
        first.push()
    assert not list(bucket.objects.all())

    monkeypatch.setattr(mirror, "EXPIRY_SECONDS", 0.3)
    bucket.put_object(Key="run/lease", Body=b"of a job that was killed")
    with Mirror("s3://mine/run") as successor:
        bucket.put_object(Key="run/lease", Body=b"of a job that took it for dead")
        with pytest.raises(UserError, match="Another job"):
            successor.push()
    assert aws.download(bucket, "run/lease") == b"of a job that took it for dead"


def test_a_divergence_is_on_s3_until_the_run_starts_again(cli, bucket, store, recipe, monkeypatch):
    keys = {"ranks": 1, "size": 16, "source": 32, "batch": 25, "rect_val": False}
    on_s3 = []

    class Looking(fi.Callback):
        def on_start(self, run, *_):
            on_s3.append(S3Prefix.at(run.out).exists("diverged.json"))

        on_error = on_start

    def train(name, seed, **more):
        fi.train(store, recipe, f"s3://mine/{name}", overrides=keys | more, seed=seed, device="cpu", callbacks=watching)

    watching = []
    for name, seed, decay in (("a0", 0, 0), ("a1", 1, 0), ("b0", 0, 1e-4)):
        train(name, seed, weight_decay=decay)
    watching.append(Looking())
    with monkeypatch.context() as patch, pytest.raises(fi.DivergedError):
        patch.setenv("TROUBLE", "nan:0:4")
        train("a2", 2, weight_decay=0)
    runs = cli("report", *(f"s3://mine/{name}" for name in ("a0", "a1", "a2", "b0")), "--json").json()
    assert [bool(each["diverged"]) for each in runs] == [False, False, True, False]
    assert [each["setting"]["verdict"] for each in runs] == ["diverged"] * 3 + ["best"]
    train("a2", 2, weight_decay=0)
    assert on_s3 == [False, True, False]


@pytest.mark.parametrize(
    ("code", "kind"), [("AccessDenied", UserError), ("EntityTooLarge", UserError), ("RequestTimeout", LostPeerError)]
)
def test_only_a_failure_that_may_pass_asks_for_a_restart(bucket, monkeypatch, code, kind):
    script = aws.Script(monkeypatch)
    script.replies["PutObject"] = lambda request: code if request["Key"] == "run/log.tsv" else None
    script.replies["ListMultipartUploads"] = lambda _: "AccessDenied"  # which a run can do without
    with Mirror("s3://mine/run") as run, pytest.raises(UserError, match=f"run/log.tsv.*{code}") as raised:
        run.folder.table_path.touch()
        run.push()
    assert raised.type is kind


def test_the_parts_that_a_killed_run_left_are_deleted(bucket):
    others = {"run/the user's file", "run2/model.safetensors"}
    for key in (*others, "run/model.safetensors"):
        bucket.Object(key).initiate_multipart_upload()
    with Mirror("s3://mine/run"):
        assert {each.key for each in bucket.multipart_uploads.all()} == others


def test_bad_addresses(cli, data, recipe, tmp_path):
    train = ("train", "--schedule", recipe, "--out")
    cli(*train, tmp_path, "s3://mine/nothing").refused("s3://mine/nothing has no store.json", "aws s3 sync")
    cli(*train, "s3://absent/run", data).refused("s3://absent/run", "does not exist")
    outcome = cli(*train, tmp_path, "s3://key:hunter2@mine/data")
    outcome.refused("no credentials")
    assert "hunter2" not in outcome.err
    cli("report", "s3://mine/nothing").refused("no run")
