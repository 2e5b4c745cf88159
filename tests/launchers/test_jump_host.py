"""Many hosts behind one real sshd with the default MaxStartups."""

import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from network import private_network
from support import wait_until

from fastimagenet.launchers import ssh
from fastimagenet.launchers.ssh import Host, on_all, on_each


@pytest.fixture
def network(tmp_path):
    with private_network(tmp_path) as network:
        network.add_machine().boot("MaxStartups 1000")  # it stands for many machines
        network.jump_through(network.add_machine())
        yield network


def hosts_behind(network, count):
    # The quickest key exchange, since one machine does the work of all.
    network.ssh_config.write_text(network.ssh_config.read_text() + "  KexAlgorithms curve25519-sha256\n")
    return [Host(f"node1.{n}", f"node1.{n}", (), ("-F", str(network.ssh_config))) for n in range(count)]


def test_no_connection_is_dropped_and_all_can_be_open_at_once(network, monkeypatch):
    monkeypatch.setattr(ssh, "_PAUSES_AFTER_DROPS", ())
    network.machines[1].boot()
    hosts = hosts_behind(network, 40)
    all_open = threading.Barrier(len(hosts), timeout=60)

    def echo(host):
        with host.run(["cat"], None) as remote:
            all_open.wait()
            remote.send(host.name.encode())
            return remote.finish()

    assert on_all(hosts, echo) == {host: host.name for host in hosts}


def test_a_connection_that_other_users_crowd_out_is_tried_again(network):
    network.machines[1].boot("MaxStartups 1")
    (host,) = hosts_behind(network, 1)
    with ThreadPoolExecutor() as pool:
        with socket.create_connection((network.machines[1].address, 22)) as other:
            assert other.recv(4) == b"SSH-"
            asked = pool.submit(host.ping)
            time.sleep(1.5)
            assert not asked.done()
        asked.result()


def test_a_refused_key_or_a_host_that_is_down_is_not_tried_again(network, monkeypatch):
    network.machines[1].boot()
    (host,) = hosts_behind(network, 1)
    monkeypatch.setattr(ssh, "_PAUSES_AFTER_DROPS", ("a pause that would raise",))
    network.machines[0].kill()
    assert "forwarding failed" in str(on_each([host], Host.ping)[host])
    (network.root / "key.pub").write_text("")
    assert "Permission denied" in str(on_each([host], Host.ping)[host])


def test_after_ctrl_c_no_host_that_waited_for_its_turn_gets_the_command(network, monkeypatch):
    monkeypatch.setattr(ssh, "LOGINS_AT_ONCE", 1)
    monkeypatch.setattr(ssh, "_logins", {})
    network.machines[1].boot()
    hosts, reached, ended = hosts_behind(network, 8), [], []

    def interrupt_once(host):
        try:
            with host.run(["true"], None):
                reached.append(host)
                if len(reached) == 1:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        finally:
            ended.append(host)

    with pytest.raises(KeyboardInterrupt):
        on_each(hosts, interrupt_once)
    wait_until(lambda: len(ended) == len(hosts), 30)
    assert len(reached) == 1
