"""S3 on MinIO over TLS, through a link that breaks, and on a bucket with a directory bucket's rules."""

import contextlib
import filecmp
import os
import random
import shutil
import socket
import subprocess
import tracemalloc
import uuid

import aws
import pytest
from support import ROOT, files_of, run, wait_until
from unreliable import CuttingProxy

from fastimagenet import UserError
from fastimagenet.data.store import staging
from fastimagenet.errors import TransientError
from fastimagenet.runs.locate import local_copy
from fastimagenet.runs.mirror import Mirror
from fastimagenet.storage import s3

MINIO = shutil.which("minio", path=f"{ROOT}/.venv-minio/bin{os.pathsep}{os.environ['PATH']}")
CHECKPOINT = "checkpoints/epoch-00001-step-0000000.safetensors"


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    """Gives its port and its certificate."""
    if not MINIO:
        pytest.skip("needs MinIO: make .venv-minio/bin/minio")
    root = tmp_path_factory.mktemp("minio")
    subject = ("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
    files = ("-keyout", root / "private.key", "-out", root / "public.crt")
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files).ok()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    keys = aws.environment("")
    settings = {"MINIO_ROOT_USER": keys["AWS_ACCESS_KEY_ID"], "MINIO_ROOT_PASSWORD": keys["AWS_SECRET_ACCESS_KEY"]}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on", "HOME": str(root)}
    command = [MINIO, "server", "--quiet", "--certs-dir", root, "--address", f"127.0.0.1:{port}", root / "data"]
    with subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: aws.accepts("127.0.0.1", port), 60, pause=0.1)
            yield port, root / "public.crt"
        finally:
            server.kill()


@pytest.fixture
def link(minio, monkeypatch, tmp_path):
    """The link to MinIO, whose `bucket` is new."""
    with CuttingProxy("127.0.0.1", minio[0], after_bytes=40_000) as link:
        session = aws.use(monkeypatch, f"https://127.0.0.1:{link.port}")
        monkeypatch.setenv("AWS_CA_BUNDLE", str(minio[1]))
        monkeypatch.setenv("FASTIMAGENET_SCRATCH", str(tmp_path / "scratch"))
        monkeypatch.setattr(s3, "RETRY_SECONDS", (0,) * len(s3.RETRY_SECONDS))
        link.bucket = session.resource("s3").create_bucket(Bucket=uuid.uuid4().hex)
        yield link


def stage_all(data, store):
    manifest = staging.describe_store(data).manifest
    return files_of(staging.stage(data, manifest, dict.fromkeys(("train", "val"), (16, 32, "full"))))


@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_a_body_that_breaks_is_fetched_again(link, store, damage):
    data = aws.upload(link.bucket, store, "my $data")
    link.pending += [damage] * 4
    assert (stage_all(data, store), link.pending) == (files_of(store), [])

    link.bucket.put_object(Key=f"run/{CHECKPOINT}", Body=(content := random.Random(0).randbytes(200_000)))
    link.pending += [damage] * 4
    with Mirror(address := f"s3://{link.bucket.name}/run") as mirror:
        assert ((mirror.folder.root / CHECKPOINT).read_bytes(), link.pending) == (content, [])
    link.pending += [damage] * 4
    with local_copy(f"{address}/{CHECKPOINT}") as copy:
        assert (copy.read_bytes(), link.pending) == (content, [])


def test_a_link_that_keeps_breaking_is_explained_and_may_be_tried_again(link):
    link.bucket.put_object(Key="run/weights", Body=bytes(200_000))
    link.pending += ["flip"] * 5
    with pytest.raises(TransientError, match=r"run/weights broke off 5 times.*SSL.*Check the network"):
        s3.S3Prefix.at(f"s3://{link.bucket.name}/run").read("weights")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("size", [20 << 20, pytest.param((5 << 30) + 1, marks=pytest.mark.slow)])
def test_a_large_checkpoint_goes_up_and_down_in_parts(link, tmp_path, size):
    address, original = f"s3://{link.bucket.name}/run", tmp_path / "original"
    with original.open("wb") as file:
        for place in range(0, size - 8, 1_000_003):
            file.seek(place)
            file.write(place.to_bytes(8))
        file.truncate(size)
    with contextlib.ExitStack() as held:
        with Mirror(address) as mirror:
            mirror.folder.checkpoints_path.mkdir()
            os.link(original, mirror.folder.root / CHECKPOINT)
            tracemalloc.start()
            held.callback(tracemalloc.stop)
            mirror.push()
        with Mirror(address) as mirror:
            assert filecmp.cmp(mirror.folder.root / CHECKPOINT, original, shallow=False)
        with local_copy(f"{address}/{CHECKPOINT}") as copy:
            assert filecmp.cmp(copy, original, shallow=False)
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    # MinIO takes more than S3's 5 GB in one request, but its ETag tells how many parts there were.
    assert int(link.bucket.Object(f"run/{CHECKPOINT}").e_tag.strip('"').partition("-")[2]) > 1
    link.bucket.objects.delete()


def test_the_lease_holds_on_a_real_server(link, monkeypatch):
    monkeypatch.setattr("fastimagenet.runs.mirror.RENEW_SECONDS", 0.1)
    with Mirror(address := f"s3://{link.bucket.name}/run"), pytest.raises(UserError, match="Another job is writing"):
        Mirror(address).__enter__()
    assert not list(link.bucket.objects.all())


def test_a_directory_bucket_is_listed_only_by_folder_and_in_any_order(cli, bucket, store, recipe, monkeypatch):
    def listing(request):
        if request["Prefix"][-1:] not in ("", "/"):
            return "InvalidArgument"
        reply = bucket.meta.client.list_objects_v2(**request)
        return {key: reply[key][::-1] for key in ("Contents", "CommonPrefixes") if key in reply}

    data, script = aws.upload(bucket, store, "data"), aws.Script(monkeypatch)
    script.replies["ListObjectsV2"] = listing
    assert stage_all(data, store) == files_of(store)
    assert s3.S3Prefix.at(data).names() == sorted(files_of(store))
    cli("train", data, "--schedule", recipe, "--out", "s3://mine/run", "--device=cpu").ok()
    cli("evaluate", data, "--weights", "s3://mine/run/model.safetensors", "--arch=tiny:resnet").ok()
    assert script.sent("ListObjectsV2")
