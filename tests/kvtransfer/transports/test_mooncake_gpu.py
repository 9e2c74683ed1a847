"""Mooncake over TCP between pools on one GPU."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest

from tandem.kvtransfer.transports.mooncake import Mooncake
from tandem.ops.backend import Backend
from tests.helpers.network_namespace import in_namespace
from tests.kvtransfer.test_resharding import LAYOUT, Actor

pytestmark = pytest.mark.gpu


@pytest.mark.skipif(not find_spec("mooncake"), reason="needs Mooncake")
@in_namespace
def test_blocks_arrive_while_another_thread_captures_graphs():
    device = Backend.choose(None, None).open(1)
    layout = replace(LAYOUT, dtype=device.activations)
    over_tcp = partial(Mooncake, host="127.0.0.1", protocol="tcp")
    one, two = Actor(device, layout, 1, 9, over_tcp), Actor(device, layout, 2, 10, over_tcp)

    def pull_both_ways():
        for _ in range(30):
            one.check_pull(two)
            two.check_pull(one)

    with ThreadPoolExecutor(1) as thread:
        pulls, captures = thread.submit(pull_both_ways), 0
        while not pulls.done():
            # Any use of the legacy stream breaks an open capture, even one with no kernel in it.
            device.record(partial(time.sleep, 0.002))()
            captures += 1
        pulls.result()
    device.synchronize()
    assert captures > 5
