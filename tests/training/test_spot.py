"""EC2's spot interruption notice, from a stand-in for the metadata service."""

import threading

import pytest
from support import assert_same_run, wait_until
from unreliable import MetadataService

import fastimagenet as fi
from fastimagenet.errors import StoppedError
from fastimagenet.training import stopping


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(stopping, "POLL_SECONDS", 0.01)
    with MetadataService() as service:
        for name, value in service.environment().items():
            monkeypatch.setenv(name, value)
        yield service
        wait_until(lambda: "spot" not in [each.name for each in threading.enumerate()])  # before its address is unset


def test_a_notice_saves_the_step_that_the_run_has_reached(service, quick_train, tmp_path):
    steps = []

    class Notice(fi.Callback):
        def on_step(self, run):
            steps.append(run.step)
            if run.step == 3:
                service.noticed.add("127.0.0.1")
                wait_until(lambda: "spot" not in [each.name for each in threading.enumerate()])

    with pytest.raises(StoppedError, match="back at 2017-09-18T08:22:00Z"):
        quick_train(watch_spot=True, callbacks=[Notice()])
    asked = service.asked
    quick_train(callbacks=[Notice()])
    assert (steps, service.asked) == ([1, 2, 3, 4, 5, 6, 7, 8], asked)
    quick_train("unbroken")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_aws_variables_turn_it_off_and_a_proxy_is_not_asked(service, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{service.port}")  # which would not know a proxy's paths
    monkeypatch.setenv("no_proxy", "")
    assert (stopping.interruption_time(), service.asked) == (None, 1)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "True")
    with pytest.raises(stopping.MetadataError, match="AWS_EC2_METADATA_DISABLED"):
        stopping.interruption_time()
    assert service.asked == 1


@pytest.mark.parametrize(("mode", "endpoint"), [("IPv4", ""), ("IPv6", ""), ("IPv6", "http://127.0.0.1:1/")])
def test_the_address_is_the_one_that_botocore_would_use(monkeypatch, mode, endpoint):
    """Nothing is sent."""
    from botocore.utils import IMDSFetcher

    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED", raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE", mode)
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", endpoint)
    config = {"ec2_metadata_service_endpoint": endpoint, "ec2_metadata_service_endpoint_mode": mode.lower()}
    assert f"{stopping.metadata_address()}/" == IMDSFetcher(config=config).get_base_url()


def test_a_bad_answer_is_reported_once_and_watching_goes_on(service, caplog):
    notice, service.notice, reasons = service.notice, "<html>", []
    service.noticed.add("127.0.0.1")
    stopping.log.addHandler(caplog.handler)
    with stopping.watching_for_notice(reasons.append):
        wait_until(lambda: service.asked > 3)
        service.notice = notice
        wait_until(lambda: reasons)
    stopping.log.removeHandler(caplog.handler)
    assert len({id(record) for record in caplog.records if "may go unseen" in record.getMessage()}) == 1
