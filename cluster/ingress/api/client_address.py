"""The address of a request's client, by which clients share the cluster."""

import os
from contextlib import suppress
from ipaddress import IPv6Address, ip_network

from starlette.requests import Request

HAPROXY_VARIABLE = "RAY_SERVE_ENABLE_HA_PROXY"

_OWN_MACHINE = ("127.0.0.1", "::1")


def client_address(request: Request) -> str:
    """HAProxy appends its peer to X-Forwarded-For. Only a peer on this machine, such as a reverse
    proxy, is believed about the one before it. For the Python proxy, uvicorn does the same."""
    hops = [request.client.host if request.client else ""]
    lines = request.headers.getlist("x-forwarded-for")
    if lines and os.environ.get(HAPROXY_VARIABLE) == "1":
        hops = [hop.strip() for hop in ",".join(lines).split(",")]
    address = next((hop for hop in reversed(hops) if hop not in _OWN_MACHINE), hops[0])
    with suppress(ValueError):  # one IPv6 host commonly has a whole /64
        parsed = IPv6Address(address)
        return str(parsed.ipv4_mapped or ip_network((int(parsed), 64), strict=False))
    return address[:64]
