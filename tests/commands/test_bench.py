"""`tandem bench` against scripted servers and a real cluster."""

import json
import signal
import threading
import time
from array import array

import pytest

from tandem.commands.bench.client import RequestOutcome
from tandem.commands.bench.metrics import GoodputLimits, compute_metrics
from tandem.commands.bench.stage import Stage
from tandem.commands.bench.trace import read_trace
from tandem.commands.bench.workload import RequestSpec, arrival_times
from tests.commands.mock_server import mock_server, tandem
from tests.helpers.shared_cluster import KEY


def event(finish_reason=None, **delta):
    choice = {"delta": delta, "finish_reason": finish_reason}
    return f"data:{json.dumps({'choices': [choice]})}\r\n\r\n"


def words_of(body):
    return body["messages"][0]["content"].split()


def stream(body, pause=0, usage=True):
    """Two chunks of output, each after a pause. Usage counts 10 tokens plus 2 for each word."""
    yield ": comment\r\n\r\n" + event(role="assistant", content="")
    time.sleep(pause)
    yield event(reasoning_content="a b")
    time.sleep(pause)
    yield event("length", content="c d")
    if usage:
        counts = {"prompt_tokens": 10 + 2 * len(words_of(body)), "completion_tokens": 5}
        yield f"data: {json.dumps({'usage': counts})}"


@pytest.fixture
def bench(tmp_path):
    """Runs the command. Returns its exit code, each rate's results, and the non-probe requests."""

    def run(flags, reply=lambda number, body: (200, stream(body)), probe_reply=stream):
        bodies, lock, output = [], threading.Lock(), tmp_path / "out.json"

        def answer(path, body):
            if path == "/v1/models":
                return 200, '{"data": [{"id": "mock"}]}'
            with lock:
                bodies.append(body)
                number = len(bodies) - 3
            return (200, probe_reply(body)) if number < 0 else reply(number, body)

        with mock_server(answer) as url:
            code = tandem("bench", url, "--output", output, *flags.split())
        return code, json.loads(output.read_text())["rates"] if bodies else None, bodies[2:]

    return run


def test_metrics_from_known_times():
    outcomes = [
        RequestOutcome(0, 0, 5, array("d", [1, 2, 5]), 6, prompt_tokens=10, completion_tokens=5),
        RequestOutcome(1, 2, 9, array("d", [5, 7]), 10, prompt_tokens=30, completion_tokens=2),
        RequestOutcome(3, 3, 5, array("d", [4, 9]), 9, error="broke"),
        RequestOutcome(4, 4, 5),
    ]
    stage = Stage(1, 4, began=0, seconds=10, outcomes=outcomes)
    s = compute_metrics(stage, GoodputLimits()).summary
    assert (s.succeeded, s.failed, s.cut_off, s.ended_early, s.goodput) == (2, 1, 1, 1, None)
    assert (s.output_tokens_per_second, s.input_tokens_per_second) == (0.7, 4)
    medians = {name: distribution.p50 for name, distribution in s.latency_ms.items()}
    assert medians == {"ttft": 2000, "tpot": 1500, "gap": 2000, "e2e": 7000, "wait": 0}
    assert s.latency_ms["ttft"].p90 == pytest.approx(2800) and s.latency_ms["wait"].max == 1000
    for limits in (
        GoodputLimits(ttft_ms=1000),
        GoodputLimits(tpot_ms=1999),
        GoodputLimits(9000, 9000, 7000),
    ):
        assert compute_metrics(stage, limits).summary.goodput == 0.1


def test_arrivals_are_poisson():
    times = arrival_times([RequestSpec(1, 1)] * 4001, 20, 1, seed=0)
    assert times[-1] == pytest.approx(200, rel=0.05)
    long_gaps = sum(times[i + 1] - times[i] > 1 / 20 for i in range(4000))
    assert long_gaps / 4000 == pytest.approx(0.368, abs=0.03)


def test_requests_overlap_and_an_empty_chunk_is_no_token(bench):
    together = threading.Barrier(4, timeout=20)

    def reply(_, body):
        together.wait()
        return 200, stream(body, 0.2)

    code, [rate], _ = bench("--requests 4 --rate 100 --input-tokens 50", reply)
    assert code == 0 and rate["tokens"]["input"]["mean"] == 50
    for row in rate["requests"]:
        assert 200 <= row["ttft_ms"] <= row["e2e_ms"] and row["e2e_ms"] >= 400
        assert row["tpot_ms"] is not None and row["output_tokens"] == 5


def test_a_concurrency_limit_holds_requests_back_and_usage_is_optional(bench, capsys):
    flags = "--requests 3 --concurrency 1 --output-tokens 4 --no-ignore-eos"
    _, [rate], bodies = bench(flags, lambda _, body: (200, stream(body, 0.05, usage=False)))
    assert rate["requests"][2]["wait_ms"] >= 200 and "ignore_eos" not in bodies[0]
    assert rate["tokens"]["input"] is None and rate["tokens"]["output"]["mean"] == 4
    assert "3 answers had no usage" in capsys.readouterr().out


def test_prompts_repeat_only_between_runs_with_one_seed(bench):
    def starts(flags):
        return {tuple(words_of(b)[:8]) for b in bench(f"--requests 3 --rate inf,999 {flags}")[2]}

    assert len(starts("") | starts("")) == 12
    assert starts("--seed 1") == starts("--seed 1")


def test_every_kind_of_failure_is_counted(bench, capsys):
    replies = [
        (429, '{"error": {"message": "full\\u001b[2J"}}'),
        (200, event(content="a")),
        (200, event(content="a") + 'data: {"error": {"message": "lost"}}\n\n'),
        (200, "{}"),
        (200, event("stop", content="a")),
    ]
    code, [rate], _ = bench("--requests 5", lambda number, _: replies[number])
    assert "4 of 5 requests failed" in code and len(rate["errors"]) == 4
    assert r"1 failed: HTTP 429: full\x1b[2J" in capsys.readouterr().out


def test_a_refused_field_stops_the_run_with_advice():
    with mock_server(lambda *_: (400, '{"detail": "unknown: ignore_eos"}')) as url:
        assert tandem("bench", url, "--model", "m").endswith("add --no-ignore-eos")


def test_ctrl_c_keeps_the_results_so_far(bench, interruptible, capsys):
    finished = threading.Event()

    def reply(number, body):
        if number == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            finished.wait(20)
        return 200, stream(body)

    code, [rate], _ = bench("--requests 5 --concurrency 1 --rate inf,1", reply)
    finished.set()
    assert (code, rate["succeeded"]) == (130, 2)
    assert "2 succeeded, 0 failed, 1 cut off, 2 not sent" in capsys.readouterr().out


def test_a_mooncake_trace_keeps_its_times_and_shared_prefixes(bench, tmp_path):
    line = '{"timestamp": %d, "input_length": 810, "output_length": %d, "hash_ids": [7, %d]}\n'
    (tmp_path / "t").write_text(line % (5600, 2, 8) + line % (5000, 1, 9))
    _, [rate], bodies = bench(f"--trace {tmp_path}/t --speed 2")
    late = rate["requests"][1]
    assert late["sent_seconds"] - late["wait_ms"] / 1000 == pytest.approx(0.3, abs=0.01)
    assert {body["max_tokens"] for body in bodies} == {1, 2}
    one, other = map(words_of, bodies)  # a block is 256 of this server's words
    assert one[:256] == other[:256] and one[256:264] != other[256:264]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_loads_however_it_was_saved(tmp_path, encoding):
    text = '{"prompt": "é", "id": 1, "max_tokens": "3"}\r\n\r\n{"input_len": 9, "prompt": null}'
    (tmp_path / "t").write_bytes(text.encode(encoding))
    assert read_trace(tmp_path / "t", "chat", None, True) == [
        RequestSpec("é", 3),
        RequestSpec(9, 0),
    ]


@pytest.mark.parametrize(
    ("flags", "trace", "message"),
    [
        ("--rate 1,0", "", "--rate takes numbers above 0"),
        ("--rate trace", "", "needs a --trace with timestamps"),
        ("--input-tokens 9-3", "", "--input-tokens must be a count"),
        ("--max-ttft-ms nan", "", "--max-ttft-ms must be a number above 0"),
        ("--plot {}/no/plot.png", "", "cannot be written"),
        ("--trace {0}/t --output {0}/t", '"a"', "would overwrite"),
        ("--trace {}/t", "\n", "has no requests"),
        ("--trace {}/t", '"a"\n\n{"prompt": ', "t, line 3: not valid JSON"),
        ("--trace {}/t", '{"prompt": "a", "timestmap": 1}', "did you mean 'timestamp'?"),
        ("--trace {}/t", '{"messages": [{"role": "User"}]}', "line 1: a message needs a role"),
        ("--trace {}/t", '{"input_length": -1}', "line 1: input_length is invalid"),
        ("--trace {}/t", '{"input_length": 1, "timestamp": 5}', "give --time-unit"),
        ("--trace {}/t", '{"prompt": "a", "timestamp": 5}\n"b"', "line 2: others have a"),
    ],
)
def test_a_mistake_shows_before_any_request(bench, tmp_path, flags, trace, message):
    (tmp_path / "t").write_text(trace)
    code, rates, _ = bench(flags.format(tmp_path))
    assert message in code and rates is None


def test_a_real_cluster_is_measured_and_the_key_is_not_saved(shared_server, tmp_path, monkeypatch):
    monkeypatch.delenv("TANDEM_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    flags = (
        "--endpoint completions --requests 4 --rate 50,inf --input-tokens 80 --output-tokens 8 "
        f"--seed 1 --max-e2e-ms 60000 --output {tmp_path}/out.json --plot {tmp_path}/plot.png"
    )
    assert tandem("bench", shared_server.url, *flags.split()) == 0
    text = (tmp_path / "out.json").read_text()
    assert KEY not in text and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert [rate["good"] for rate in json.loads(text)["rates"]] == [4, 4]
    for rate in json.loads(text)["rates"]:
        assert rate["tokens"]["input"]["mean"] == pytest.approx(80, abs=10)
        assert (rate["tokens"]["output"]["mean"], rate["cached_tokens"]) == (8, 0)
    shared_server.wait_until_idle()
