"""A pytest plugin for a run that may be cut off: `pytest -p tests.in_time --results FILE --done FILE`.

Each test is written down as not reached once it is collected, and again when it has an outcome.
"""

from pathlib import Path

import pytest

from benchmarks.gpu_check.results import FAILED, NOT_REACHED, PASSED, SKIPPED, Results
from benchmarks.gpu_check.testing import COLLECTING


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="the file to which outcomes are added")
    parser.addoption("--done", type=Path, help="a file with the ids of tests to leave out, one to a line")


def pytest_collection_modifyitems(config, items):
    done = set(config.getoption("--done").read_text().split("\n"))
    items[:] = [item for item in items if item.nodeid not in done]


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Recorder(config))


class _Recorder:
    def __init__(self, config):
        self.config, self.results = config, Results(config.getoption("--results"))
        self.has_collected, self.failed = False, set()

    def note_collected(self, ids):
        if not self.has_collected:  # each of xdist's workers collects the same tests
            self.has_collected = True
            for name in ids:
                self.results.add(name, NOT_REACHED)
            self.results.add(COLLECTING, PASSED)

    def pytest_collection_finish(self, session):
        if session.items:
            self.note_collected(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        if ids:
            self.note_collected(ids)

    def pytest_sessionfinish(self, exitstatus):
        """With nothing left to run, all is collected too. With nothing at all, a path is wrong."""
        if self.results.having(PASSED) and exitstatus in (
            pytest.ExitCode.NO_TESTS_COLLECTED,
            pytest.ExitCode.TESTS_FAILED,
        ):
            self.note_collected([])

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.failed.add(report.nodeid)
            lines = report.longreprtext.splitlines() or [""]
            reason = next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])
            self.results.add(report.nodeid, FAILED, reason=reason)
            # A run that is cut off prints no summary.
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)
        elif report.skipped:
            reason = "expected to fail" if hasattr(report, "wasxfail") else report.longrepr[2]
            self.results.add(report.nodeid, SKIPPED, reason=reason.removeprefix("Skipped: "))
        elif report.when == "call" and report.nodeid not in self.failed:
            self.results.add(report.nodeid, PASSED)

    pytest_collectreport = pytest_runtest_logreport
