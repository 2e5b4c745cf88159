import aws
import pytest
from ec2 import Account

from fastimagenet.launchers.ec2 import cloud as requests
from fastimagenet.launchers.ec2 import fleet, launch, resources, scripts
from fastimagenet.launchers.ssh import DryRunHost
from fastimagenet.launchers.ssh_launcher import SshLauncher


@pytest.fixture
def account(cloud, store, recipe, tmp_path, monkeypatch):
    """An account with all that a launch needs. Its `script` stands in for moto, and its `index` for PyPI."""
    for retrying, polling in ((fleet, fleet), (requests, resources)):
        monkeypatch.setattr(retrying, "RETRY_SECONDS", 0.01)
        monkeypatch.setattr(polling, "POLL_SECONDS", 0.01)
    (for_16_gpus := tmp_path / "recipe.toml").write_text(recipe.read_text().replace("ranks = 4", "ranks = 16"))
    account = Account(cloud, store, for_16_gpus, tmp_path)
    account.script, account.index = aws.Script(monkeypatch), tmp_path / "index"
    account.script.replies["GetServiceQuota"] = lambda request: account.quota(request, 1000)
    account.script.replies["GetParameter"] = lambda _: {"Parameter": {"Value": account.image}}
    monkeypatch.setattr(scripts, "DEFAULT_INDEX", account.index.as_uri())
    for name in scripts.REQUIRED:
        account.publish(name)
    return account


@pytest.fixture
def without_ssh(monkeypatch):
    """moto's instances have addresses that are not ours, so nothing may try them. Gives the jobs that were started."""
    jobs, start = [], SshLauncher._start

    def noted(self, job):
        if not self._fleet._resources.cloud.dry_run:
            jobs.append(job)
        return start(self, job)

    monkeypatch.setattr("fastimagenet.launchers.ssh.Host.run", None)
    monkeypatch.setattr(fleet, "Host", DryRunHost)
    monkeypatch.setattr(fleet, "as_tarball", bytes)
    monkeypatch.setattr(launch, "in_background", lambda *_: None)  # another process would have the real ssh
    monkeypatch.setattr(SshLauncher, "_start", noted)
    return jobs
