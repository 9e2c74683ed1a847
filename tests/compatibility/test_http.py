"""Today's server has the routes, request fields and metrics of every recorded release."""

import pytest

from tests.compatibility.compare import assert_nothing_lost, each_release, load_record
from tests.compatibility.http_probe import describe_metrics, describe_routes


@pytest.fixture(scope="module")
def metrics(shared_server):
    return describe_metrics(shared_server)


@each_release
def test_no_route_or_request_field_is_lost(release, shared_server):
    assert_nothing_lost(load_record(release, "http")["routes"], describe_routes(shared_server))


@each_release
def test_no_metric_or_label_is_lost(release, metrics):
    assert_nothing_lost(load_record(release, "http")["metrics"], metrics)
