"""A pytest plugin for the two passes of `make test`.

The first pass hands whole files to two workers. The second runs the tests marked `serial`, one at
a time, with the machine to themselves.
"""

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "serial: must not run beside another test")


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen the tests
def pytest_collection_modifyitems(config, items):
    """Workers take the long files first, or one would be left to finish the last by itself."""
    if hasattr(config, "workerinput"):
        long_files = {item.path for item in items if item.get_closest_marker("timeout")}
        items.sort(key=lambda item: item.path not in long_files)
