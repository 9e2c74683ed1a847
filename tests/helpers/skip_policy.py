"""A pytest plugin: tests marked `gpu` skip where there is none, and in CI no other test may skip.

Elsewhere a test skips if a program or package is missing. With TANDEM_CI=1 that is a failure,
since it means that .ci/run no longer installs all that the tests need.
"""

import os
from functools import cache

import pytest

from tandem.ops.backend import Backend


@cache
def has_gpu():
    return Backend.choose(None, None).device == "cuda"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped where there is none")


def pytest_collection_modifyitems(items):
    for item in filter(_lacks_gpu, items):
        item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, so that it sees the final outcome
def pytest_runtest_makereport(item):
    report = yield
    if not (hasattr(report, "wasxfail") or _lacks_gpu(item)):
        _fail_if_skipped_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _fail_if_skipped_in_ci(report)
    return report


def _lacks_gpu(item):
    return item.get_closest_marker("gpu") is not None and not has_gpu()


def _fail_if_skipped_in_ci(report):
    if report.skipped and os.environ.get("TANDEM_CI") == "1":
        path, line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = (
            f"{reason} ({path}:{line})\n"
            "In CI only tests marked gpu may skip; have .ci/run install what this one needs."
        )
