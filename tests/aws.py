"""moto's server, and an environment in which boto3 can reach nothing else."""

import contextlib
import os
import socket
import subprocess
import sys

from support import ROOT, files_of, wait_until


def environment(endpoint):
    settings = {"ACCESS_KEY_ID": "AKIADUMMYDUMMYDUMMY1", "SECRET_ACCESS_KEY": "dummy-secret-never-to-be-seen"}
    settings |= {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1", "ENDPOINT_URL": endpoint}
    settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    return {f"AWS_{name}": value for name, value in settings.items()} | {"no_proxy": "*"}


@contextlib.contextmanager
def moto_server(address="127.0.0.1"):
    """Yields its endpoint."""
    with socket.create_server((address, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, str(ROOT / "tests/moto_server.py"), address, str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: _accepts(address, port))
            yield f"http://{address}:{port}"
        finally:
            server.kill()


def use(patch, endpoint):
    """Points this process's boto3 at `endpoint`, and returns a session."""
    import boto3

    from fastimagenet.storage import s3

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        patch.delenv(name)
    for name, value in environment(endpoint).items():
        patch.setenv(name, value)
    s3._client.cache_clear()
    return boto3.Session()


def upload(bucket, folder, prefix):
    for name, content in files_of(folder).items():
        bucket.put_object(Key=f"{prefix}/{name}", Body=content)
    return f"s3://{bucket.name}/{prefix}"


def download(bucket, key):
    return bucket.Object(key).get()["Body"].read()


def _accepts(address, port):
    with socket.socket() as client:
        return client.connect_ex((address, port)) == 0
