"""Searches for the one request that pauses another client's stream for longest, on a real server.

TANDEM_BYSTANDER sets the number of requests that the search draws.
"""

import gc
import http.client
import os
import threading
import time
from contextlib import closing, suppress
from select import select

import pytest
from hypothesis import HealthCheck, Phase, given, note, settings, target
from hypothesis import strategies as st

from tandem.core.errors import short_repr
from tests.cluster.ingress.api import heavy_requests as heavy
from tests.cluster.ingress.api.heavy_requests import CHAT, COMPLETIONS, HELLO, HIGH_ID
from tests.cluster.server import Server, eventually
from tests.helpers.chat_tokenizer import add_tokenizer, tool
from tests.helpers.tiny_models import save_random_model

pytestmark = pytest.mark.serial  # it times the gaps in a stream

LONGEST_GAP = 0.25
CONTEXT = 16_384
EXAMPLES = int(os.environ.get("TANDEM_BYSTANDER", 20))
# The heavy client then hangs up, which is work too. The largest requests would take hours.
PATIENCE = 15 if "TANDEM_BYSTANDER" in os.environ else 4


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("least")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    save_random_model(folder, "llama", max_position_embeddings=CONTEXT, **sizes, **heads)
    # The pool holds every row at its longest, so that the bystander is never preempted.
    flags = f"--device cpu --prefill 0 --num-threads 1 --num-blocks {64 * CONTEXT // 16}"
    # At the end of a long prompt, the default of 256 tokens makes even this model's step 0.1 s.
    flags += " --max-num-batched-tokens 64"
    with Server(add_tokenizer(folder), flags) as server:
        yield server


def post(server, path, data):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", path, data, {"content-type": "application/json"})
    return connection


class Bystander(threading.Thread):
    """Reads one stream after another, and notes the gaps within each."""

    def __init__(self, server):
        super().__init__()
        self._server = server
        self.gaps, self.should_stop, self.has_failed = [], False, False

    def run(self):
        body = {"prompt": [5], "max_tokens": CONTEXT - 1, "stream": True, "ignore_eos": True}
        try:
            while not self.should_stop:
                with closing(post(self._server, COMPLETIONS, heavy.encode(body))) as connection:
                    self._read(connection.getresponse())
        except Exception:
            self.has_failed = True
            raise

    def _read(self, response):
        last, tail = time.monotonic(), b""
        with response:
            while not (self.should_stop or tail.endswith(b"data: [DONE]\n\n")):
                piece = response.read1(1 << 16)
                now = time.monotonic()
                self.gaps.append(now - last)
                last, tail = now, (tail + piece)[-300:]
                assert piece and b'{"error":' not in tail


def requests_on_actors(server):
    return sum(actor["running"] + actor["waiting"] for actor in server.actors())


def send_heavy(server, path, data):
    """The status, or None if the client gave up before it came. It reads without parsing."""
    with closing(post(server, path, data)) as connection, suppress(TimeoutError):
        while not select([connection.sock], [], [], 0.2)[0] and requests_on_actors(server) < 2:
            pass  # it is still being prepared
        deadline = time.monotonic() + PATIENCE
        connection.sock.settimeout(PATIENCE)
        with connection.getresponse() as response, suppress(TimeoutError):
            while time.monotonic() < deadline and response.read1(1 << 20):
                pass
        return response.status


def measure(server, path, data):
    """The heavy request's status and the bystander's longest gap, until the request has left."""
    server.wait_until_idle(60)
    bystander = Bystander(server)
    bystander.start()
    gc.disable()  # a pause of this process is no gap
    try:
        eventually(lambda: bystander.gaps, 60)
        status = send_heavy(server, path, data)
        eventually(lambda: requests_on_actors(server) < 2, 60)
        time.sleep(0.2)
    finally:
        bystander.should_stop = True
        bystander.join()
        gc.enable()
    assert not bystander.has_failed
    return status, max(bystander.gaps)


def check_gap(server, path, body):
    """A stall that the request causes comes back each time, and one of a busy machine does not."""
    data, gaps = heavy.encode(body), []
    while len(gaps) < 3 and min(gaps, default=LONGEST_GAP) >= LONGEST_GAP:
        status, gap = measure(server, path, data)
        assert status in (None, 200, 400, 413)
        gaps.append(gap)
    print(f"{' '.join(f'{gap:.3f}' for gap in gaps)} s, {status}, {path}, {len(data):,} bytes")
    assert min(gaps) < LONGEST_GAP
    return status, min(gaps)


def test_stop_strings_that_nearly_match_pause_nobody(server):
    body = {"prompt": "a", "n": 60, "max_tokens": 1000, "stop": heavy.near_stops(), "stream": True}
    status, _ = check_gap(server, COMPLETIONS, body | heavy.forcing(heavy.LETTER_A))
    assert status == 200


def up_to(limit):
    """Mostly large, and the limit itself is the simplest."""
    return st.integers(0, 40).map(lambda step: max(int(limit / 1.1 ** (step * step / 16)), 1))


@st.composite
def generations(draw):
    n, length = draw(up_to(128)), draw(up_to(CONTEXT - 1))
    body = {"n": n, "stream": draw(st.booleans()), "return_token_ids": True, "ignore_eos": True}
    body["stream_options"] = {"continuous_usage_stats": draw(st.booleans())}
    body |= draw(st.sampled_from([{}, heavy.full_rows()]))
    body |= draw(st.sampled_from([{}, *map(heavy.forcing, (heavy.LETTER_A, heavy.HALF_CHARACTER))]))
    if draw(st.booleans()):
        body["stop"] = heavy.near_stops(draw(up_to(64)), draw(up_to(1024)))
    top = draw(st.sampled_from([20, None, 0]))
    if draw(st.booleans()):
        body |= {"messages": HELLO, "logprobs": top is not None, "top_logprobs": top}
        body["tools"] = [tool(f"f{index}") for index in range(draw(up_to(512)))]
        body["tool_choice"] = draw(st.sampled_from(["auto", "required", "none"]))
        return CHAT, body | {"ignore_eos": body["tool_choice"] != "required"}
    prompts, echo = draw(up_to(1024 // n)), draw(st.booleans())
    if echo and top is not None:
        length = max(min(length, 2_000_000 // (n * prompts * (top + 1))), 1)
    prompt = "x" * length if draw(st.booleans()) else [HIGH_ID] * min(length, 1_900_000 // prompts)
    body |= {"prompt": [prompt] * prompts, "echo": echo, "logprobs": top}
    return COMPLETIONS, body | {"max_tokens": draw(up_to(CONTEXT - length))}


@st.composite
def large_bodies(draw):
    place, filler = draw(st.sampled_from([*heavy.PLACES])), draw(st.sampled_from([*heavy.FILLERS]))
    return CHAT, heavy.stuffed_chat(place, filler, draw(up_to(1_990_000)))


@st.composite
def conversions(draw):
    if draw(st.booleans()):
        return "/detokenize", {"tokens": [draw(st.integers(0, 330))] * draw(up_to(8 * CONTEXT))}
    text = draw(st.sampled_from("🦜x")) * draw(up_to(32 * CONTEXT - 25_000))
    return "/tokenize", {"prompt": text, "return_token_strs": draw(st.booleans())}


@pytest.mark.timeout(0 if "TANDEM_BYSTANDER" in os.environ else 600)
def test_no_request_pauses_a_bystander_for_long(server):
    found = []

    @settings(
        max_examples=EXAMPLES,
        phases=[Phase.generate, Phase.target],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(generations(), large_bodies(), generations(), conversions()).map(Drawn))
    def search(request):
        note(repr(request))
        status, gap = check_gap(server, request.path, request.body)
        found.append((gap, status, repr(request)))
        target(gap)

    search()
    print("the worst:", max(found, key=lambda each: each[0]))
    assert any(status == 200 for _, status, _ in found)


class Drawn:
    """A request, which may be too large to print."""

    def __init__(self, path_and_body):
        self.path, self.body = path_and_body

    def __repr__(self):
        fields = (f"{name}={short_repr(value, 40)}" for name, value in self.body.items())
        return f"{self.path} {', '.join(fields)}"
