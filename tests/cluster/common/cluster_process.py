"""Runs tests in a child process that has a Ray cluster and a network namespace of its own."""

import json
import os
import sys
import tempfile
import traceback
from functools import cache
from pathlib import Path

import pytest

from tandem.cluster.common import ray_compat
from tests.helpers.network_namespace import run_in_namespace

CLUSTER_TESTS = []

# Ray reads its variables on import, so they are set before this module is imported.
CHILD_SCRIPT = f"""
import importlib, os, pathlib, sys
from tandem.cluster.ray_settings import configure_ray
scratch = pathlib.Path(sys.argv[1])
os.environ.update(RAY_TMPDIR=str(scratch), RAY_SERVE_ENABLE_HA_PROXY="0", CUDA_VISIBLE_DEVICES="")
os.environ.pop("RAY_ADDRESS", None)
configure_ray("127.0.0.1", scratch, 100)
importlib.import_module(sys.argv[2])
from {__name__} import run_cluster_tests
run_cluster_tests(scratch / "errors.json")
"""


def on_cluster(test):
    """Runs a test in the child process that has the cluster. They all run, in the file's order."""
    CLUSTER_TESTS.append(test)

    def report(cluster_errors):
        if error := cluster_errors[test.__name__]:
            pytest.fail(error, pytrace=False)

    return report


def run_in_child(module):
    """Each traceback of the module's cluster tests, or None. Ray ends with the namespace."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        done = run_in_namespace([sys.executable, "-c", CHILD_SCRIPT, scratch, module], timeout=280)
        assert done.returncode == 0, done.stdout[-6000:]
        return json.loads((Path(scratch) / "errors.json").read_text())


def run_cluster_tests(output):
    log_folder()  # if this fails no test may run, or Ray would start a cluster with its defaults
    errors = {}
    for test in CLUSTER_TESTS:
        try:
            errors[test.__name__] = test()
        except (Exception, pytest.fail.Exception):
            errors[test.__name__] = traceback.format_exc()
    output.write_text(json.dumps(errors))
    os._exit(0)  # an orderly shutdown takes seconds


@cache
def log_folder():
    """Starts the cluster on the first call."""
    return ray_compat.start_local_cluster()
