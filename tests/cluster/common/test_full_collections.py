"""Each case runs in a process of its own, since the collector's settings are global."""

import gc
import subprocess
import sys
import weakref

from tandem.cluster.common.full_collections import defer_full_collections
from tests.helpers.network_namespace import ROOT


class Cycle:
    def __init__(self):
        self.itself = self


def churn(defers):
    """Prints the full collections while objects come and go, and whether an old cycle was freed."""
    gc.freeze()
    gc.collect()
    if defers:
        defer_full_collections()
    cycle = Cycle()
    gc.collect(1)  # it is old now
    reference, cycle = weakref.ref(cycle), None
    before = gc.get_stats()[2]["collections"]
    for _ in range(50):
        in_flight = [[] for _ in range(100_000)]
        in_flight.clear()
    print(gc.get_stats()[2]["collections"] - before, reference() is None)


def run(defers):
    command = [sys.executable, "-c", f"from {__name__} import churn; churn({defers})"]
    count, is_freed = subprocess.check_output(command, cwd=ROOT, text=True).split()
    return int(count), is_freed == "True"


def test_full_collections_are_rare_but_still_free_old_cycles():
    (usual, _), (deferred, is_freed) = run(False), run(True)
    assert 0 < deferred <= usual / 5 and is_freed
