"""A pytest plugin for a run that must end in time: `pytest -p tests.in_time --last-start SECONDS_SINCE_1970`."""

import random
import time

import pytest


def pytest_addoption(parser):
    parser.addoption("--last-start", type=float, default=float("inf"), help="later tests are skipped")
    parser.addoption("--first", action="append", default=[], metavar="TEXT", help="run first what has this in its id")


def pytest_collection_modifyitems(config, items):
    """After the chosen tests come the others, shuffled, so that what time allows is a sample of them all."""
    chosen = config.getoption("--first")

    def rank(item):
        place = next((place for place, text in enumerate(chosen) if text in item.nodeid), len(chosen))
        return place, bool(item.get_closest_marker("replay"))

    random.Random(0).shuffle(items)
    items.sort(key=rank)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if time.time() > item.config.getoption("--last-start"):
        pytest.skip("there was no time for it")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_FailuresAtOnce(config))


class _FailuresAtOnce:
    """A run that is cut off prints no summary."""

    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self.config.pluginmanager.get_plugin("terminalreporter")
            terminal.write(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)

    pytest_collectreport = pytest_runtest_logreport
