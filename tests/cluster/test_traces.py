"""Traces of a real cluster, read back from an OTLP receiver."""

import os
import secrets
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import openai
import pytest

from tests.cluster.server import Server, eventually
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.otlp_receiver import OtlpReceiver
from tests.helpers.tiny_models import save_random_model

CALLER, KEY, LONG = "00f067aa0ba902b7", "secret", 3000


@pytest.fixture(scope="module")
def receiver():
    with OtlpReceiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def server(tmp_path_factory, receiver):
    folder = tmp_path_factory.mktemp("model")
    save_random_model(folder, "llama", max_position_embeddings=4096)
    flags = (
        "--device cpu --num-threads 1 --decode 2 --min-decode 2 --min-prefill 1 --no-rebalance "
        f"--min-remote-prefill 20 --num-blocks 256 --served-model-name tiny --api-key {KEY} "
        f"--shutdown-timeout 0 --otlp-traces-endpoint grpc://{receiver.grpc_address}"
    )
    with Server(add_tokenizer(folder), flags, key=KEY) as server:
        yield server


class Trace:
    """A caller's trace, and a request under it."""

    def __init__(self, server, receiver, prompt, flags="01", key=KEY, **fields):
        self.id, self._receiver = secrets.token_hex(16), receiver
        headers = {"traceparent": f"00-{self.id}-{CALLER}-{flags}", "tracestate": "caller=1"}
        self.response = server.client.with_options(api_key=key).completions.create(
            model="tiny",
            prompt=prompt,
            extra_headers=headers | {"x-request-id": self.id},
            extra_body={"ignore_eos": True},
            **fields,
        )

    def spans(self):
        """Waits for the HTTP request's span, which ends last."""

        def ours():
            return [span for span in self._receiver.spans if span.trace == self.id]

        eventually(lambda: any(span.parent == CALLER for span in ours()), 60)
        return ours()

    def named(self, name):
        return [span for span in self.spans() if span.name == name]

    def phases(self):
        """Their names and actors, in order."""
        names = ("wait", "prefill", "decode", "preemption", "replay")
        return [(s.name, s.attributes["tandem.actor"]) for s in self.spans() if s.name in names]


def serving(server, role):
    return [actor["id"] for actor in server.actors(role) if actor["state"] == "serving"]


def begin(server, receiver):
    """A trace whose stream has begun, and its decode actor."""
    eventually(lambda: len(serving(server, "decode")) == 2, 120)
    server.wait_until_idle(60)
    trace = Trace(server, receiver, [5] * 10, max_tokens=LONG, stream=True)
    list(islice(trace.response, 5))
    [busy] = eventually(lambda: [actor for actor in server.actors("decode") if actor["running"]])
    return trace, busy


def test_a_request_has_its_phases_under_the_callers_span(server, receiver):
    began = time.time()
    trace = Trace(server, receiver, "private words " * 20, max_tokens=30, temperature=0.5)
    [http], [request] = trace.named("POST /v1/completions"), trace.named("llm_request")
    assert (http.parent, request.parent) == (CALLER, http.id)
    assert began <= http.start <= request.start < request.end <= http.end <= time.time()
    assert {span.parent for span in trace.spans()} == {CALLER, http.id, request.id}
    assert {span.raw.trace_state for span in trace.spans()} == {"caller=1"}
    assert not any(span.failed or "private" in str(span.raw) for span in trace.spans())

    [prefill], [handoff] = serving(server, "prefill"), trace.named("hand-off")
    decode = handoff.attributes["tandem.actor"]
    assert decode in serving(server, "decode")
    assert trace.phases() == [("wait", decode), ("prefill", prefill), ("decode", decode)]
    assert handoff.attributes["tandem.source_actor"] == prefill
    size = eventually(lambda: server.metric("kv_transfer_bytes_total"))
    assert handoff.attributes["tandem.kv_bytes"] == size
    assert {
        "gen_ai.response.model": "tiny",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.usage.prompt_tokens": trace.response.usage.prompt_tokens,
        "gen_ai.usage.completion_tokens": 30,
        "gen_ai.response.finish_reasons": ["length"],
    }.items() <= request.attributes.items()
    assert trace.id in request.attributes["gen_ai.request.id"]

    for histogram, latency in {
        "queue": "time_in_queue",
        "prefill": "time_in_model_prefill",
        "inference": "time_in_model_inference",
    }.items():
        seconds = server.metric(f"request_{histogram}_time_seconds_sum")
        assert 0 < seconds == pytest.approx(request.attributes[f"gen_ai.latency.{latency}"])


def test_choices_share_a_trace_and_a_refusal_has_only_its_http_span(server, receiver):
    before = len(receiver.spans)
    Trace(server, receiver, [1], flags="00")
    with pytest.raises(openai.AuthenticationError):
        Trace(server, receiver, [1], key="wrong")
    with pytest.raises(openai.BadRequestError):
        Trace(server, receiver, [1], max_tokens=10**6)
    trace = Trace(server, receiver, [1], n=3)
    assert len(trace.named("llm_request")) == len(trace.named("decode")) == 3
    [refusal] = [span for span in receiver.spans[before:] if span.trace != trace.id]
    assert refusal.attributes["http.response.status_code"] == 400


def test_every_preemption_is_a_span(server, receiver):
    with ThreadPoolExecutor(8) as pool:
        traces = list(pool.map(lambda i: Trace(server, receiver, [i], max_tokens=1300), range(8)))
    spans = [span for trace in traces for span in trace.named("preemption")]
    eventually(lambda: 0 < len(spans) == server.metric("num_preemptions_total"))
    for trace in traces:
        names = " ".join(name for name, _ in trace.phases())
        assert names.replace(" preemption prefill decode", "") == "wait prefill decode"


def test_a_drain_shows_as_a_migration(server, receiver):
    trace, busy = begin(server, receiver)
    assert server.request(f"/cluster/actors/{busy['id']}/drain", {})[0] == 200
    list(trace.response)
    [migration] = trace.named("migration")
    source, target = (migration.attributes[f"tandem.{name}"] for name in ("source_actor", "actor"))
    assert source == busy["id"] != target and migration.attributes["tandem.kv_bytes"]
    assert trace.phases()[1:] == [("prefill", source), ("decode", source), ("decode", target)]
    assert sum(span.attributes.get("tandem.output_tokens", 0) for span in trace.spans()) == LONG


def test_a_killed_actor_shows_as_a_replay(server, receiver):
    trace, busy = begin(server, receiver)
    os.kill(busy["pid"], signal.SIGKILL)
    list(trace.response)
    [replay], [request] = trace.named("replay"), trace.named("llm_request")
    assert replay.attributes["tandem.source_actor"] == busy["id"] and not request.failed
    names, actors = zip(*trace.phases(), strict=True)
    assert names == ("wait", "prefill", "decode", "replay", "prefill", "decode")
    assert actors[2] == busy["id"] != actors[3] == actors[5]


def test_a_request_that_a_shutdown_ends_is_an_error_and_its_spans_are_sent(server, receiver):
    trace = Trace(server, receiver, [5] * 10, max_tokens=4000, n=8, stream=True)
    next(trace.response)
    server.process.terminate()
    with pytest.raises(openai.APIError, match="shut down"):
        list(trace.response)
    assert server.process.wait(60) == 0
    failed = [span for span in trace.named("llm_request") if span.failed]
    assert {span.attributes["error.type"] for span in failed} == {"ShuttingDown"}
