"""No stop waits for ever on a node that hangs."""

import json
import os
import subprocess

import pytest
from support import stub_commands

from fastimagenet.errors import TransientError
from fastimagenet.launchers import daemon, ssh
from fastimagenet.launchers.node_requests import MARKER


@pytest.mark.parametrize(("seconds_to_save", "answers"), [(None, False), (0, False), (30, True)])
def test_a_stop_is_given_longer_only_for_the_save_that_a_node_announces(
    tmp_path, monkeypatch, seconds_to_save, answers
):
    def say(**content):
        return f"echo '{MARKER}{json.dumps(content)}'"

    announcement = "" if seconds_to_save is None else say(seconds_to_save=seconds_to_save)
    node = [
        '[ "$1" = -G ] && exit',
        "echo fastimagenet-logged-in",
        announcement,
        "sleep 3 > /dev/null",
        say(running=False),
    ]
    stub_commands(tmp_path, {"ssh": "\n".join(node)})
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(ssh, "ANSWER_SECONDS", 1)
    host = ssh.Host("node", "node.invalid", ["fastimagenet"])
    if answers:
        assert host.ask("stop", 1, run="run", for_good=True) == {"running": False}
    else:
        with pytest.raises(ssh.UnreachableError, match="in time"):
            host.ask("stop", 1, run="run", for_good=True)


@pytest.mark.timeout(20)
def test_a_job_that_outlives_its_kill_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(daemon, "STOP_SECONDS", 0.2)
    job = daemon.Daemon("run", "here")
    # The lock stays held, as by a process that waits for a hung disk.
    with job._lock(), subprocess.Popen(["sleep", "15"]) as agent:
        (job.folder / "pid").write_text(str(agent.pid))
        with pytest.raises(TransientError, match="has not ended"):
            job.stop()
