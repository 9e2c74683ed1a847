"""A training loop's use of /sleep and /wake_up, on two ingress replicas. The tests run in order."""

import json
import re
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import openai
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from tandem import LLM, SamplingParams
from tests.cluster.server import eventually, is_alive
from tests.commands.mock_server import tandem
from tests.helpers.shared_cluster import ADMIN_KEY, KEY
from tests.helpers.tiny_models import edit_json, save_random_model

PROMPT = list(range(10, 90))
REPLICAS = range(4)  # calls that reach both, since they take turns


def train(folder):
    """Rewrites the weights where they are."""
    weights = load_file(folder / "model.safetensors")
    save_file({name: w[::-1].copy() for name, w in weights.items()}, folder / "model.safetensors")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """As a trainer saves it: no tokenizer, and a config.json in an older transformers' words."""
    folder = tmp_path_factory.mktemp("step 1 é")
    save_random_model(folder, "llama", max_position_embeddings=4096)
    edit_json(folder / "config.json", drop=["rope_parameters"], rope_theta=1e4, use_cache=False)
    train(folder)
    return folder


def call(shared_server, path, body=b""):
    status, text = shared_server.request(path, body, ADMIN_KEY)
    return status, json.loads(text)


def is_sleeping(shared_server):
    return [json.loads(shared_server.request("/is_sleeping")[1])["is_sleeping"] for _ in REPLICAS]


def workers(shared_server):
    return [p for p in shared_server.processes() if is_alive(p) and "Worker" in p.name()]


def answer(shared_server):
    """The tokens, their logprobs, and how many of the prompt's came from a cache."""
    extra = {"return_token_ids": True, "ignore_eos": True}
    reply = shared_server.client.completions.create(
        model="tiny", prompt=PROMPT, logprobs=0, seed=1, extra_body=extra
    )
    [choice], cached = reply.choices, reply.usage.prompt_tokens_details.cached_tokens
    return choice.token_ids, choice.logprobs.token_logprobs, cached


def answer_of(folder):
    params = SamplingParams(seed=1, ignore_eos=True)
    [output] = LLM(folder, device="cpu", num_blocks=16).generate(PROMPT, params)[0].outputs
    return output.token_ids, output.token_logprobs, 0


def kill_controller(shared_server):
    [first] = [
        p for p in shared_server.processes() if is_alive(p) and "ray::Controller" in p.name()
    ]
    first.kill()


@pytest.mark.parametrize(
    ("path", "body", "status", "field"),
    [
        ("/sleep?level=0", b"", 400, "level"),
        ("/sleep?mode=keep", b"", 400, "mode"),
        ("/sleep?timeout=nan", b"", 400, "timeout"),
        ("/sleep", {"mode": "abort"}, 400, "mode"),
        ("/wake_up?model_path=/x", b"", 400, "model_path"),
        ("/wake_up", {"path": "/x"}, 400, "path"),
        ("/wake_up", {"model_path": "/x\0"}, 400, "model_path"),
        ("/wake_up", {"model_path": "/x"}, 409, None),
    ],
)
def test_a_call_that_cannot_be_honoured_changes_nothing(shared_server, path, body, status, field):
    assert shared_server.request(path, body, KEY)[0] == 403
    got, reply = call(shared_server, path, body)
    assert (got, reply["error"]["param"]) == (status, field)
    assert not any(is_sleeping(shared_server))


def test_sleep_lets_streams_finish_and_returns_when_the_processes_are_gone(shared_server):
    assert answer(shared_server) != answer(shared_server)  # the second time it is cached
    fields = {"seed": 2, "max_tokens": 20}
    expected = list(shared_server.stream(PROMPT, **fields))
    lost, processes = shared_server.metric("actors_lost_total"), workers(shared_server)
    assert len(processes) == 3
    for process in processes:  # so that the requests are still running
        process.suspend()
    with ThreadPoolExecutor() as pool:
        streams = [pool.submit(list, shared_server.stream(PROMPT, **fields)) for _ in REPLICAS]
        time.sleep(0.3)
        sleeps = [pool.submit(call, shared_server, "/sleep?level=1") for _ in range(2)]
        try:
            eventually(lambda: all(is_sleeping(shared_server)), 5)
            assert shared_server.request("/v1/completions", {"prompt": PROMPT})[0] == 503
            time.sleep(1)
            assert not any(future.done() for future in streams + sleeps)
        finally:
            for process in processes:
                process.resume()
        for sleep in sleeps:
            assert sleep.result() == (200, {"is_sleeping": True, "weight_version": 0})
            assert not any(map(is_alive, processes))
        assert all(stream.result() == expected for stream in streams)
    assert shared_server.metric("actors_lost_total") == lost


def test_a_sleeping_server_refuses_requests_and_says_why(shared_server, capsys):
    for _ in REPLICAS:
        with pytest.raises(openai.InternalServerError, match="is asleep") as refusal:
            answer(shared_server)
        error = refusal.value
        assert (error.status_code, error.code) == (503, "asleep")
        assert error.response.headers["retry-after"]
    assert shared_server.request("/health")[0] == 503
    assert [model.id for model in shared_server.client.models.list()] == ["tiny"]
    assert shared_server.actors() == [] and shared_server.metric("actors") == 0
    assert shared_server.metric("engine_sleep_state", sleep_state="awake") == 0
    assert tandem("status", shared_server.url, "--api-key", KEY) == 0
    assert capsys.readouterr().out.startswith(f"{shared_server.url}: asleep\n")


def test_a_failed_load_says_why_and_leaves_it_asleep(shared_server, trained, tmp_path):
    shutil.copytree(trained, tmp_path / "cut")
    with (tmp_path / "cut/model.safetensors").open("r+b") as file:
        file.truncate(9999)
    for path, why in ((tmp_path / "cut", "is damaged"), ("./nowhere", "there is no folder")):
        status, reply = call(shared_server, "/wake_up", {"model_path": str(path)})
        assert (status, reply["error"]["param"]) == (400, "model_path")
        assert why in reply["error"]["message"]
    assert call(shared_server, "/wake_up?timeout=0")[0] == 504
    assert all(is_sleeping(shared_server)) and not workers(shared_server)


def test_new_weights_give_their_own_answer_with_no_cache_hit(shared_server, trained):
    body = json.dumps({"model_path": str(trained)})
    with socket.create_connection(("127.0.0.1", shared_server.port)) as impatient:
        head = f"Host: x\r\nAuthorization: Bearer {ADMIN_KEY}\r\nContent-Length: {len(body)}"
        impatient.sendall(f"POST /wake_up HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        eventually(lambda: shared_server.metric("actors", state="starting"))
    woken = call(shared_server, "/wake_up?tags=weights&tags=kv_cache")  # it waits for the first
    assert woken == (200, {"is_sleeping": False, "weight_version": 1})
    assert all(len(shared_server.actors()) == 3 for _ in REPLICAS)
    assert answer(shared_server) == answer_of(trained)
    eventually(lambda: shared_server.metric("handoffs_total") == 1)
    assert call(shared_server, "/wake_up", body.encode()) == woken

    guided = shared_server.client.completions.create(
        model="tiny", prompt="?", extra_body={"guided_regex": "[a-f]{5}"}
    )
    assert re.fullmatch("[a-f]{5}", guided.choices[0].text)


def test_a_replacement_does_not_serve_from_rewritten_files(shared_server, trained):
    before = answer(shared_server)[:2]
    train(trained)
    kill_controller(shared_server)
    psutil.Process(shared_server.actors("prefill")[0]["pid"]).kill()
    refusal = re.escape(f"the weights in {trained} on 127.0.0.1 are not those")
    eventually(lambda: time.sleep(0.5) or re.search(refusal, shared_server.ray_logs()), 90)
    assert len(shared_server.actors()) == 2 and answer(shared_server)[:2] == before


def test_a_stream_that_outlasts_the_wait_gets_an_error(shared_server):
    stream = shared_server.stream(PROMPT, max_tokens=4000)
    assert len(list(islice(stream, 2))) == 2
    processes = [psutil.Process(actor["pid"]) for actor in shared_server.actors()]
    for process in processes:
        process.suspend()
    assert call(shared_server, "/sleep?timeout=0.5")[0] == 200
    assert not any(map(is_alive, processes))
    with pytest.raises(openai.APIError, match="put to sleep before the request finished"):
        list(stream)


def test_a_new_controller_stays_asleep_and_rereads_the_last_path(shared_server, trained):
    kill_controller(shared_server)
    statuses = (call(shared_server, "/wake_up", {"model_path": "./x"})[0] for _ in range(9))
    assert next(s for s in statuses if s != 503) == 400  # and not the 409 of one that is awake
    assert call(shared_server, "/wake_up") == (200, {"is_sleeping": False, "weight_version": 2})
    assert answer(shared_server) == answer_of(trained)
    assert shared_server.metric("weight_version") == 2
