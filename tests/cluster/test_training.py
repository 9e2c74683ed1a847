"""What a team that trains does with one real cluster: adapters, new weights and quick sleeps.

It has a prefill actor, two decode actors and two ingress replicas. The tests run in order.
"""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import openai
import psutil
import pytest
import torch

from tandem import LLM, SamplingParams
from tests.cluster.controller.test_sleep import kill_controller
from tests.cluster.server import Server, eventually, is_alive
from tests.engine.test_weight_updates import DOWN, edit, trained
from tests.helpers.adapters import request_for, save_adapter
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.tiny_models import edit_json, save_random_model

pytestmark = pytest.mark.timeout(900)

KEY, ADMIN_KEY = "users-key", "admins-key"
PROMPT = list(range(10, 90))
REPLICAS = range(4)  # calls that reach both, since they take turns
ADAPTERS = ["pirate", "poet", 'a "quoted" näme', "fourth"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    base = save_random_model(folder / "base", "llama", max_position_embeddings=4096)
    trained(folder / "base", folder / "step 1")
    add_tokenizer(folder / "base")
    for seed in range(len(ADAPTERS)):
        save_adapter(folder / f"adapter{seed}", base, seed, r=4 * (1 + seed))
    save_adapter(folder / "dora", base, use_dora=True)
    save_adapter(folder / "wide", base, r=17)
    return folder


@pytest.fixture(scope="module")
def expected(files, backend):
    """A fresh start's answer."""

    def expected(model="base", adapter=None, tokens=16, **settings):
        params = SamplingParams(seed=1, ignore_eos=True, max_tokens=tokens)
        settings |= {"device": backend.device, "deterministic": True, "num_blocks": 256}
        with LLM(files / model, enable_lora=True, max_num_seqs=2, **settings) as llm:
            request = None if adapter is None else request_for(files / f"adapter{adapter}")
            [output] = llm.generate(PROMPT, params, lora_request=request)[0].outputs
        return list(zip(output.token_ids, output.token_logprobs, strict=True))

    return expected


@pytest.fixture(scope="module")
def server(files, backend):
    flags = (
        f"--device {backend.device} --deterministic --num-threads 1 --prefill 1 --decode 2 "
        "--min-decode 2 --api-server-count 2 --min-remote-prefill 20 --num-blocks 2048 "
        "--max-num-seqs 16 --speculative ngram --kv-offloading-size 0.01 --served-model-name tiny "
        f"--api-key {KEY} --admin-api-key {ADMIN_KEY} --enable-sleep-mode --max-loras 2 "
        f"--lora-modules pirate={files}/adapter0 poet=adapter1"
    )
    with Server(files / "base", flags, key=KEY, cwd=files) as server:
        server.model = "tiny"
        yield server


def call(server, path, body=b""):
    status, text = server.request(path, body, ADMIN_KEY)
    return status, text if text.startswith("Success") else json.loads(text)


def load(server, name, folder, **more):
    body = {"lora_name": name, "lora_path": str(folder), **more}
    return call(server, "/v1/load_lora_adapter", body)


def update(server, folder, query=""):
    return call(server, f"/update_weights{query}", {"model_path": str(folder)})


def reply(server, model="tiny", tokens=16):
    extra = {"return_token_ids": True, "ignore_eos": True}
    return server.client.completions.create(
        model=model, prompt=PROMPT, logprobs=0, seed=1, max_tokens=tokens, extra_body=extra
    )


def tokens_of(reply):
    [choice] = reply.choices
    return list(zip(choice.token_ids, choice.logprobs.token_logprobs, strict=True))


def answer(server, model="tiny"):
    return tokens_of(reply(server, model))


def stream(server, model, tokens):
    return server.stream(PROMPT, model=model, seed=1, max_tokens=tokens)


def pids(server):
    return {actor["pid"] for actor in server.actors()}


def names(server):
    return [model.id for model in server.client.models.list()]


def wait_for_actors(server, without=()):
    def are_back():
        return all(len(found := pids(server)) == 3 and not found & {*without} for _ in REPLICAS)

    eventually(are_back, 180)


@contextmanager
def frozen(processes):
    """So that requests are still running."""
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in filter(is_alive, processes):
            process.resume()


def test_adapters_are_listed_and_chosen_by_model(server, files, expected):
    assert server.request("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": "y"})[0] == 403
    assert server.request("/v1/unload_lora_adapter", {"lora_name": "poet"})[0] == 403
    for seed in (2, 3):
        assert load(server, ADAPTERS[seed], files / f"adapter{seed}")[0] == 200
    assert all(names(server) == ["tiny", *ADAPTERS] for _ in REPLICAS)
    card = server.client.models.retrieve("poet")
    assert (card.parent, card.root) == ("tiny", str(files / "adapter1"))

    models = {"tiny": expected()} | {name: expected(adapter=n) for n, name in enumerate(ADAPTERS)}
    with ThreadPoolExecutor(20) as pool:  # more adapters than slots
        replies = list(pool.map(lambda model: reply(server, model), [*models] * 8))
    assert [(each.model, tokens_of(each)) for each in replies] == [*models.items()] * 8
    assert len(set(map(tuple, models.values()))) == 5
    eventually(lambda: server.metric("handoffs_total") >= 5 <= server.metric("lora_loads_total"))
    assert server.metric("handoff_failures_total") == 0
    server.wait_until_idle()


def test_the_router_keeps_an_adapter_where_it_is(server):
    def holders():
        return [actor["id"] for actor in server.actors("decode") if "poet" in actor["adapters"]]

    def send(model, count):
        for number in range(count):  # no prefix is shared, so only the adapter can steer them
            server.client.completions.create(model=model, prompt=[100 + number], max_tokens=2)

    send("poet", 1)
    time.sleep(1.5)  # for both replicas to hear of it
    before = holders(), server.metric("lora_loads_total")
    send("poet", 20)
    time.sleep(1.5)
    assert (holders(), server.metric("lora_loads_total")) == before and holders()


@pytest.mark.parametrize(
    ("name", "folder", "status", "field", "message"),
    [
        ("new", "dora", 400, "lora_path", "the adapter 'new': .*use_dora"),
        ("new", "wide", 400, "lora_path", "rank 17, but --max-lora-rank is 16"),
        ("new", "base", 400, "lora_path", "no adapter_config.json"),
        ("new", "nowhere", 400, "lora_path", "there is no folder"),
        ("poet", "adapter0", 400, "lora_name", "load_inplace"),
        ("tiny", "adapter0", 400, "lora_name", "the model's own"),
        ("", "adapter0", 400, "lora_name", "printable"),
    ],
)
def test_a_bad_adapter_is_refused_while_requests_run(
    server, files, expected, name, folder, status, field, message
):
    running = stream(server, "poet", 200)
    first = next(running)
    got, refusal = load(server, name, files / folder)
    assert (got, refusal["error"]["param"]) == (status, field)
    assert re.search(message, refusal["error"]["message"])
    assert [first, *running] == expected(adapter=1, tokens=200)
    assert names(server) == ["tiny", *ADAPTERS]


def test_a_name_loaded_again_meets_no_old_kv_and_its_old_requests_end_as_they_began(
    server, files, expected
):
    """The old adapter's files are gone, and its request is replayed after it has lost its name."""
    assert load(server, "loop", shutil.copytree(files / "adapter2", files / "loop"))[0] == 200
    assert call(server, "/v1/unload_lora_adapter", {"lora_name": ADAPTERS[2]})[0] == 200
    assert call(server, "/v1/unload_lora_adapter", {"lora_name": ADAPTERS[2]})[0] == 404
    with pytest.raises(openai.NotFoundError, match="/v1/models"):
        answer(server, ADAPTERS[2])

    edit_json(files / "loop/adapter_config.json", lora_alpha=5)
    running = stream(server, "loop", 3500)
    first = list(islice(running, 2))
    eventually(lambda: 'running_lora_adapters="loop"' in server.request("/metrics")[1])
    assert load(server, "loop", files / "loop", load_inplace=True)[0] == 200
    [busy] = eventually(lambda: [a["pid"] for a in server.actors("decode") if a["running"]])
    psutil.Process(busy).kill()
    fresh = reply(server, "loop")
    assert fresh.usage.prompt_tokens_details.cached_tokens == 0
    assert tokens_of(fresh) != expected(adapter=2)
    assert [*first, *running] == expected(adapter=2, tokens=3500)
    wait_for_actors(server, [busy])


def test_new_actors_and_a_new_controller_know_the_adapters(server, files, expected):
    before, old = answer(server, "loop"), pids(server)
    shutil.rmtree(files / "loop")
    kill_controller(server)
    for pid in old:
        psutil.Process(pid).kill()
    wait_for_actors(server, old)
    assert answer(server, "loop") == before and answer(server, "poet") == expected(adapter=1)


def test_an_update_lets_requests_finish_holds_new_ones_and_mixes_nothing(server, files, expected):
    before, answers = pids(server), {0: expected(tokens=60), 1: expected("step 1", tokens=60)}
    assert server.request("/update_weights", {"model_path": "x"})[0] == 403

    def traffic():
        replies = []
        while len(replies) < 2 or replies[-2].weight_version == 0:
            replies.append(reply(server, tokens=60))
            assert server.request("/health")[0] == 200
        return replies

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(traffic) for _ in range(4)]
        time.sleep(1)
        assert update(server, files / "step 1") == (
            200,
            {"is_sleeping": False, "weight_version": 1},
        )
        replies = [each for client in clients for each in client.result()]
    assert all(tokens_of(each) == answers[each.weight_version] for each in replies)
    assert {each.weight_version for each in replies} == {0, 1} and pids(server) == before
    assert answer(server, "poet") == expected("step 1", 1)
    handoffs = server.metric("handoffs_total")
    server.client.completions.create(model="tiny", prompt=PROMPT[::-1], max_tokens=2)
    eventually(lambda: server.metric("handoffs_total") > handoffs)
    assert server.metric("handoff_failures_total") == 0


def test_every_dialect_names_the_version(server):
    chat = {"model": "poet", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
    bodies = {"/v1/chat/completions": chat, "/v1/messages": chat}
    bodies["/v1/responses"] = {"model": "poet", "input": "hi", "max_output_tokens": 16}
    for path, body in bodies.items():
        whole = json.loads(server.request(path, body)[1])
        assert (whole["weight_version"], whole["model"]) == (1, "poet")
        first_event = server.request(path, body | {"stream": True})[1].split("\n\n")[0]
        assert '"weight_version":1' in first_event


def test_after_a_bad_checkpoint_the_old_weights_serve(server, files, expected, tmp_path):
    before, nan = pids(server), trained(files / "base", tmp_path / "nan")
    edit(nan, **{DOWN: torch.full((128, 200), torch.nan)})
    edit(short := trained(files / "base", tmp_path / "short"), **{DOWN: None})
    running = stream(server, "tiny", 300)
    first = next(running)
    for folder, why in (short, "lacks"), (tmp_path / "none", "no folder"), (nan, "NaN"):
        status, refusal = update(server, folder, "" if folder == nan else "?mode=abort")
        assert (status, refusal["error"]["param"]) == (400, "model_path")
        assert why in refusal["error"]["message"] and "go on serving" in refusal["error"]["message"]
    assert [first, *running] == expected("step 1", tokens=300)
    for _ in REPLICAS:
        assert tokens_of(last := reply(server)) == expected("step 1") and last.weight_version == 1
    assert pids(server) == before


def test_a_request_that_outlasts_the_wait_ends_with_an_error(server, files, expected):
    running = stream(server, "tiny", 4000)
    next(running)
    with ThreadPoolExecutor() as pool:
        assert update(server, files / "base", "?mode=abort")[1]["weight_version"] == 2
        with pytest.raises(openai.APIError, match="replaced before the request finished"):
            pool.submit(list, running).result()
    assert answer(server) == expected()
    server.wait_until_idle()


def test_a_controller_that_dies_in_an_update_leaves_one_version(server, files, expected):
    """It dies while it waits for a frozen actor to pause, and the others have paused."""
    before = pids(server)
    running = stream(server, "tiny", 4000)  # which keeps the update waiting
    next(running)

    def state():
        return json.loads(server.request("/cluster")[1])["state"]

    with ThreadPoolExecutor() as pool:
        updating = pool.submit(update, server, files / "step 1", "?timeout=1")
        eventually(lambda: state() == "pausing")
        with frozen([psutil.Process(server.actors("prefill")[0]["pid"])]):
            eventually(lambda: state() == "updating_weights", 30)
            time.sleep(0.5)
            kill_controller(server)
        assert updating.result()[0] == 503
    running.close()
    for _ in REPLICAS:
        assert tokens_of(last := reply(server)) == expected() and last.weight_version == 2
    wait_for_actors(server)
    assert pids(server) == before


def test_a_quick_sleep_keeps_the_processes_and_reads_files_that_changed(server, files, expected):
    before, loop = pids(server), shutil.copytree(files / "base", files / "checkpoint")
    assert update(server, loop)[0] == 200
    for version, model in (4, "base"), (5, "step 1"):
        assert call(server, "/sleep?level=1")[1]["is_sleeping"]
        assert server.metric("engine_sleep_state", sleep_state="weights_offloaded") == 1
        assert server.request("/v1/completions", {"prompt": PROMPT})[0] == 503
        if model != "base":
            (loop / "model.safetensors").write_bytes(b"half")
            kill_controller(server)
            statuses = (call(server, "/wake_up")[0] for _ in range(9))
            assert next(status for status in statuses if status != 503) == 400
            shutil.copy(files / model / "model.safetensors", loop)
        assert call(server, "/wake_up") == (200, {"is_sleeping": False, "weight_version": version})
        handoffs = server.metric("handoffs_total")
        assert answer(server, "poet") == expected(model, 1) and pids(server) == before
        eventually(lambda handoffs=handoffs: server.metric("handoffs_total") > handoffs)
    assert server.metric("handoff_failures_total") == 0


def test_updates_in_quick_succession_let_a_lost_actor_be_replaced(server, files):
    psutil.Process(lost := server.actors("prefill")[0]["pid"]).kill()

    def is_starting():
        return lost not in pids(server) and json.loads(server.request("/cluster")[1])["starting"]

    eventually(is_starting, 30)
    assert update(server, files / "base")[0] == 200
    eventually(is_starting, 30)
    assert update(server, files / "base")[0] == 200
    assert len(pids(server)) == 3


def test_a_sleep_does_not_wait_for_an_order_that_waits_for_it(server):
    running = stream(server, "tiny", 4000)
    next(running)
    with ThreadPoolExecutor() as pool:
        with frozen([psutil.Process(actor["pid"]) for actor in server.actors("decode")]):
            sleeping = pool.submit(call, server, "/sleep?timeout=300")
            eventually(lambda: call(server, "/is_sleeping", None)[1]["is_sleeping"])
            unloading = pool.submit(call, server, "/v1/unload_lora_adapter", {"lora_name": "loop"})
            time.sleep(0.5)
        running.close()
        assert sleeping.result(60)[0] == unloading.result(60)[0] == 200
    assert call(server, "/wake_up")[0] == 200


def test_level_2_still_ends_the_processes_and_adapters_outlive_it(server, files, expected):
    processes = list(map(psutil.Process, pids(server)))
    assert call(server, "/sleep?level=1")[0] == call(server, "/sleep?level=2")[0] == 200
    assert not any(map(is_alive, processes))
    assert update(server, files / "base") == (200, {"is_sleeping": False, "weight_version": 9})
    assert answer(server, "fourth") == expected(adapter=3)
    assert server.stop() == 0 and "Traceback" not in server.log()


def test_an_adapter_as_the_model_is_served_and_updated_on_several_ranks(files, tmp_path):
    """On two attention groups of two ranks each."""
    base = save_random_model(tmp_path / "base", "qwen3_moe")
    new = trained(tmp_path / "base", tmp_path / "new")
    save_adapter(folder := tmp_path / "adapter", base)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(tmp_path / "base"))

    def assert_answers(server, model):
        params = SamplingParams(seed=1, ignore_eos=True)
        llm = LLM(model, device="cpu", enable_lora=True, num_blocks=16)
        [output] = llm.generate(PROMPT, params, lora_request=request_for(folder))[0].outputs
        with ThreadPoolExecutor() as pool:
            [got] = set(pool.map(lambda _: tuple(answer(server, server.model)), range(6)))
        assert [token for token, _ in got] == output.token_ids
        assert [logprob for _, logprob in got] == pytest.approx(output.token_logprobs, abs=2e-4)

    flags = (
        "--device cpu --num-threads 1 --prefill 0 -tp 2 -dp 2 --num-blocks 64 --enable-sleep-mode"
    )
    with Server(folder, flags) as server:
        assert names(server) == [str(folder)]
        assert_answers(server, tmp_path / "base")
        assert server.request("/update_weights", {"model_path": str(new)})[0] == 200
        assert server.request("/sleep", b"")[0] == server.request("/wake_up", b"")[0] == 200
        assert_answers(server, new)
        assert server.metric("actors_lost_total") == 0
