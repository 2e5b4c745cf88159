"""A pytest plugin that prints each failure and skip when it happens. pytest's own report is lost if it is cut off."""

import os
import sys

# pytest captures the original while a test runs.
_OUTPUT = os.fdopen(os.dup(sys.__stdout__.fileno()), "w")
_is_worker = False


def pytest_configure(config):
    global _is_worker
    _is_worker = hasattr(config, "workerinput")


def pytest_runtest_logreport(report):
    if not _is_worker and not report.passed:
        what = f"FAILED {report.nodeid}\n{report.longreprtext}" if report.failed else f"Not checked: {report.nodeid}"
        reason = f": {report.longrepr[2]}" if report.skipped and isinstance(report.longrepr, tuple) else ""
        print(f"\n{what}{reason}", file=_OUTPUT, flush=True)
