"""Which address a request counts under. tests/cluster/test_fairness.py has the real proxy."""

import pytest
from starlette.requests import Request

from tandem.cluster.ingress.api.client_address import HAPROXY_VARIABLE, client_address


@pytest.mark.parametrize(
    ("has_haproxy", "peer", "forwarded_for", "address"),
    [
        (False, "192.0.2.1", ["198.51.100.9"], "192.0.2.1"),
        (True, "10.0.0.1", ["192.0.2.1"], "192.0.2.1"),
        (True, "10.0.0.1", ["198.51.100.9, made up", "192.0.2.1"], "192.0.2.1"),
        (True, "127.0.0.1", ["made up, 192.0.2.1", "127.0.0.1"], "192.0.2.1"),
        (True, "127.0.0.1", ["127.0.0.1"], "127.0.0.1"),
        (True, "10.0.0.1", ["2001:db8::1:2"], "2001:db8::/64"),
        (False, "::ffff:192.0.2.1", [], "192.0.2.1"),
    ],
)
def test_only_our_proxy_and_this_machine_are_believed(
    monkeypatch, has_haproxy, peer, forwarded_for, address
):
    monkeypatch.setenv(HAPROXY_VARIABLE, str(int(has_haproxy)))
    headers = [(b"x-forwarded-for", line.encode()) for line in forwarded_for]
    request = Request({"type": "http", "client": (peer, 9), "headers": headers})
    assert client_address(request) == address
