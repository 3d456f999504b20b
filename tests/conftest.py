"""Make every Hypothesis test repeatable, and let CI refuse skips."""

import os

import pytest
from hypothesis import HealthCheck, settings

# Whole runs of the kit, other processes, frameworks and notebooks.
SLOW = [f"tests/{folder}/*" for folder in ("conformance", "backends", "docs", "ports")]
SLOW += ["test_cli.py", "test_supervision.py", "test_bert.py", "test_peers.py", "test_e3x.py"]
QUICK = ["test_any_reference.py"]

settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")


def _refusing_skips(report):
    """A test skips only for a missing peer, and in CI none may be missing."""
    if os.environ.get("REFNN_NO_SKIPS") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"REFNN_NO_SKIPS is set, but: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refusing_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refusing_skips((yield))


def pytest_collection_modifyitems(items):
    for item in items:
        if any(item.path.match(pattern) for pattern in SLOW) and not any(
            map(item.path.match, QUICK)
        ):
            item.add_marker(pytest.mark.slow)
