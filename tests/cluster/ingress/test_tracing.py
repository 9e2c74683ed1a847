"""The exporter's settings and the caller's context, from an app to an OTLP receiver."""

import asyncio
import os
import time

import httpx
import pytest
from fastapi import FastAPI, Response

from tandem.cluster.ingress.request_trace import HTTP_TRACE
from tandem.cluster.ingress.tracing import Tracing
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError
from tests.cluster.server import eventually
from tests.helpers.otlp_receiver import OtlpReceiver

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def receiver(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    with OtlpReceiver() as receiver:
        yield receiver


async def complete(status: int = 200):
    if not status:
        raise ValueError("the prompt")
    return Response("traced" if HTTP_TRACE.get() else "", status)


def post(endpoint, headers=(), path="/v1/completions", times=1):
    """Runs a replica's whole life. Returns the last answer, and the seconds of the slowest."""
    app, tracing = FastAPI(), Tracing(ServeConfig(model="m", otlp_traces_endpoint=endpoint))
    app.post(path.partition("?")[0])(complete)
    tracing.add_to(app)

    async def run():
        transport, seconds = httpx.ASGITransport(app, raise_app_exceptions=False), []
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            for _ in range(times):
                began = time.monotonic()
                response = await client.post(path, headers=list(headers))
                seconds.append(time.monotonic() - began)
        await tracing.shutdown()
        return response.text, max(seconds)

    return asyncio.run(run())


@pytest.mark.parametrize("scheme", ["grpc://", "http://", ""])
def test_grpc_is_the_default_and_spans_are_sent_at_shutdown(receiver, monkeypatch, scheme):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    post(scheme + receiver.grpc_address)
    [span] = receiver.spans
    assert (span.name, span.parent, span.failed) == ("POST /v1/completions", "", False)
    assert span.resource["service.name"] == "tandem" and abs(span.start - time.time()) < 60


@pytest.mark.parametrize(
    ("variable", "endpoint", "path"),
    [
        ("TRACES_PROTOCOL", "http://{}/other/v1/traces", "/other/v1/traces"),
        ("TRACES_PROTOCOL", "http://{}/", "/v1/traces"),
        ("PROTOCOL", "{}", "/v1/traces"),
    ],
)
def test_http_is_chosen_by_the_standard_variables(receiver, monkeypatch, variable, endpoint, path):
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{variable}", "http/protobuf")
    post(endpoint.format(receiver.http_address))
    assert len(receiver.spans) == 1 and receiver.paths == {path}


def test_an_unknown_protocol_is_refused_by_name(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(TandemError, match="OTEL_EXPORTER_OTLP_PROTOCOL is 'http/json'; set it to"):
        post(receiver.grpc_address)


def test_variables_name_the_service_and_add_headers(receiver, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "chat")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "region=north")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=seven")
    post(receiver.grpc_address)
    assert {"service.name": "chat", "region": "north"}.items() <= receiver.spans[0].resource.items()
    assert receiver.headers["x-tenant"] == "seven"


@pytest.mark.parametrize(
    ("scheme", "variables"), [("https://", {}), ("grpc://", {"TRACES_INSECURE": "false"})]
)
def test_nothing_goes_in_the_clear_if_tls_is_asked_for(receiver, monkeypatch, scheme, variables):
    for name, value in (variables | {"TIMEOUT": "0.5"}).items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", value)
    assert post(scheme + receiver.grpc_address)[0] == "traced" and not receiver.spans


def test_the_span_continues_the_callers_trace_and_state(receiver):
    states = [("tracestate", "a=1"), ("tracestate", "b=2")]
    post(receiver.grpc_address, [("traceparent", f"00-{TRACE}-{PARENT}-01"), *states])
    [span] = receiver.spans
    assert (span.trace, span.parent, span.raw.trace_state) == (TRACE, PARENT, "a=1,b=2")


@pytest.mark.parametrize(
    "header", [b"", b"\xff", f"00-{TRACE}-{'0' * 16}-01", f"ff-{TRACE}-{PARENT}-00", "0" * 9000]
)
def test_a_malformed_traceparent_starts_a_new_trace(receiver, header):
    assert post(receiver.grpc_address, [("traceparent", header)])[0] == "traced"
    [span] = receiver.spans
    assert span.trace != TRACE and not span.parent


@pytest.mark.parametrize("reason", ["caller", "sampler", "disabled", "route", "no flag"])
def test_a_request_that_is_not_sampled_is_not_traced_at_all(receiver, monkeypatch, reason):
    if reason == "sampler":
        monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    monkeypatch.setenv("OTEL_SDK_DISABLED", str(reason == "disabled"))
    headers = [("traceparent", f"00-{TRACE}-{PARENT}-0{int(reason != 'caller')}")]
    path = "/tokenize" if reason == "route" else "/v1/completions"
    assert post(None if reason == "no flag" else receiver.grpc_address, headers, path)[0] == ""
    assert not receiver.spans


@pytest.mark.parametrize(("status", "kind"), [(400, None), (503, "503"), (0, "ValueError")])
def test_only_the_servers_faults_are_errors(receiver, status, kind):
    post(receiver.grpc_address, path=f"/v1/completions?status={status}")
    [span] = receiver.spans
    assert (span.failed, span.attributes.get("error.type")) == (bool(kind), kind)
    assert "the prompt" not in str(span.raw)


def test_a_collector_that_hangs_delays_no_request_and_hardly_the_shutdown(receiver, monkeypatch):
    for name, value in {
        "SCHEDULE_DELAY": 1,
        "MAX_QUEUE_SIZE": 8,
        "MAX_EXPORT_BATCH_SIZE": 4,
    }.items():
        monkeypatch.setenv(f"OTEL_BSP_{name}", str(value))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "60")
    receiver.answering.clear()
    began = time.monotonic()
    _, slowest = post(receiver.grpc_address, times=100)
    assert receiver.headers and not receiver.spans  # a call is under way
    assert slowest < 2 and time.monotonic() - began < 15
    receiver.answering.set()
    eventually(lambda: len(receiver.spans) > 8, 30)  # the first batch, and the latest that fit
