import os

import pytest


def pytest_sessionfinish(session):
    """In CI a skip is a failure: it would hide a missing compiler or model."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter.stats.get("skipped"):
        reporter.write_line("\nerror: tests were skipped, which CI does not allow", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
