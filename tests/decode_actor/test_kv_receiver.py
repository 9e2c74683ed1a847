"""Hand-offs between real engines, with a fault at every moment."""

import shutil
from dataclasses import replace

import msgpack
import pytest
from safetensors.torch import load_file, save_file

from tandem import LLM, SamplingParams, TandemError
from tandem.core.messages import PeerLost
from tandem.core.output_tokens import PromptReport, Tokens
from tandem.core.reasoning import Reasoning
from tandem.core.request import RequestLimits
from tandem.kvtransfer.handoff_record import HandoffRecord
from tandem.kvtransfer.leases import LEASE_SECONDS
from tandem.kvtransfer.messages import Confirmed, Fetch, Offer
from tests.engine.simulation import Cluster, make_engine
from tests.helpers.tiny_models import VOCAB, edit_json
from tests.helpers.top_logprobs import pack_top

SETTINGS = {"block_size": 4, "num_blocks": 40, "max_num_batched_tokens": 12}


def make_request(length, max_tokens=6, first=1, **fields):
    params = SamplingParams(seed=1, max_tokens=max_tokens, **fields)
    return RequestLimits(VOCAB, frozenset(), 160, 160).make_request(
        range(first, first + length), params
    )


@pytest.fixture
def cluster(tiny_llama):
    return Cluster(make_engine(tiny_llama, **SETTINGS), make_engine(tiny_llama, **SETTINGS))


@pytest.fixture(scope="module")
def colocated(tiny_llama):
    llm = LLM(tiny_llama, device="cpu", num_blocks=16)

    def answer(request):
        params = request.params.model_copy(update={"ignore_eos": True})
        [output] = llm.generate(request.tokens, params)[0].outputs
        return output.token_ids, output.token_logprobs, output.finish_reason

    return answer


def sent(cluster, kind):
    return [message for message in cluster.sent if isinstance(message, kind)]


def counters(cluster):
    return cluster.decode.engine.scheduler.counters


@pytest.mark.parametrize("length", [1, 3, 4, 5, 11, 12, 13, 23, 24, 25])
@pytest.mark.parametrize("max_tokens", [1, 2, 6])
def test_prompts_around_block_and_chunk_edges(cluster, colocated, length, max_tokens):
    request = make_request(length, max_tokens)
    cluster.submit(request)
    cluster.settle()
    assert cluster.answer(request) == colocated(request)
    assert (counters(cluster).handoffs, counters(cluster).prefill_tokens) == (1, 0)


def test_blocks_move_while_the_prompt_still_computes(cluster):
    cluster.submit(make_request(100))
    cluster.run_until(lambda: sent(cluster, Confirmed))
    assert 0 < cluster.prefill.engine.scheduler.counters.prefill_tokens < 100


def test_only_blocks_that_the_decode_actor_lacks_move(cluster, colocated):
    cluster.submit(make_request(21), remote=False)
    cluster.settle()
    request = make_request(30)
    cluster.submit(request)
    cluster.settle()
    assert [place for offer in sent(cluster, Offer) for place in offer.blocks] == [5, 6, 7]
    size = 3 * cluster.decode.engine.pool.layout.block_bytes
    assert cluster.decode.role.kv_receiver.bytes_received == {"object_store": size}
    assert cluster.answer(request) == colocated(request)


def test_a_short_uncached_remainder_stays_on_the_decode_actor(tiny_llama):
    cluster = Cluster(*(make_engine(tiny_llama, **SETTINGS) for _ in "pd"), min_remote_prefill=10)
    for length in (9, 40, 45):
        cluster.submit(make_request(length))
        cluster.settle()
    assert [len(fetch.request.tokens) for fetch in sent(cluster, Fetch)] == [40]


@pytest.mark.parametrize("fault", ["hang-up", "ingress dies", "prefill dies", "decode dies"])
def test_a_fault_at_any_moment_returns_all_blocks(tiny_llama, colocated, fault):
    """From queued, through prefill and transfer, to decoding. The clock stands still, so nothing
    comes back merely because a lease ran out."""
    request, lengths = replace(make_request(30), ingress="ingress"), set()
    for moment in range(0, 120, 2):
        cluster = Cluster(*(make_engine(tiny_llama, **SETTINGS) for _ in "pd"))
        cluster.submit(request)
        for _ in range(moment):
            cluster.run_events()
        lengths.add(len(cluster.answer(request)[0]))
        if fault == "hang-up":
            cluster.abort(request)
        elif fault == "ingress dies":
            cluster.links["ingress", "decode"].append(PeerLost("ingress"))
        else:
            cluster.kill(fault.split()[0])
        cluster.settle()
        if fault == "prefill dies":
            assert cluster.answer(request) == colocated(request)
    assert {0, 1, 6} <= lengths


def test_a_receiver_that_outlives_its_lease_discards_what_it_read(cluster, colocated):
    request, decode, prefill = make_request(10), cluster.decode, cluster.prefill
    cluster.submit(request)
    cluster.run_until(lambda: decode.jobs)
    slow_pull = decode.jobs.popleft()
    cluster.now += LEASE_SECONDS
    prefill.role.step()
    assert prefill.engine.scheduler.block_counts().used == 0
    pool = prefill.engine.pool
    pool.write(range(40), pool.read(range(40)) * 0)  # as if other prompts had reused the blocks
    slow_pull()
    cluster.settle()
    assert [confirmed.held for confirmed in sent(cluster, Confirmed)] == [False]
    assert counters(cluster).prefill_tokens >= 10
    assert cluster.answer(request) == colocated(request)


@pytest.mark.parametrize("half", ["export", "pull"])
def test_a_failed_copy_falls_back_to_local_prefill(cluster, colocated, half, caplog):
    def fail(*_):
        raise OSError("store full")

    for actor in (cluster.prefill, cluster.decode):
        setattr(actor.transfers.transports[0], half, fail)
    cluster.submit(request := make_request(30))
    cluster.settle()
    assert cluster.answer(request) == colocated(request)
    assert "store full" in caplog.text


@pytest.mark.parametrize("field", ["block_size", "kv_dtype", "weights", "model_config"])
def test_actors_that_differ_refuse_by_name(tiny_llama, tmp_path, colocated, field, caplog):
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    if field == "weights":
        weights = load_file(tiny_llama / "model.safetensors")
        weights["model.layers.1.mlp.up_proj.weight"][77, 3] += 1
        save_file(weights, tmp_path / "model.safetensors")
    if field == "model_config":
        edit_json(tmp_path / "config.json", rms_norm_eps=0.1)
    changes = {"block_size": {"block_size": 8}, "kv_dtype": {"kv_cache_dtype": "int8"}}
    other = make_engine(tmp_path, **SETTINGS | changes.get(field, {}))
    cluster = Cluster(other, make_engine(tiny_llama, **SETTINGS))
    cluster.submit(request := make_request(10))
    cluster.settle()
    assert f"{field} is " in caplog.text
    assert not sent(cluster, Fetch)
    assert cluster.answer(request) == colocated(request)

    record = HandoffRecord(other.fingerprint, request, Tokens("", 0, [], [], None)).pack()
    with pytest.raises(TandemError, match=f"{field} is "):
        HandoffRecord.unpack(record, cluster.decode.engine.fingerprint)


def test_a_record_round_trips_and_other_bytes_are_refused(cluster):
    fingerprint = cluster.decode.engine.fingerprint
    request = make_request(5, logit_bias={3: -1.5}, stop="ü", stop_token_sequences=[[1, 2]])
    more = {"reasoning": Reasoning(3, 4, True, 9), "grammar": "start: /a/", "seed": 2**64 - 1}
    top = ((7, -0.25), (8, -2.0))
    generated = Tokens(
        request.id, 0, [7], [-0.25], "stop", [pack_top(top)], PromptReport(16, ((-1.0, top),))
    )
    record = HandoffRecord(
        fingerprint, replace(request, tokens=(*request.tokens, 7), **more), generated
    )
    assert HandoffRecord.unpack(record.pack(), fingerprint) == record
    with pytest.raises(TandemError, match="version is 8 here but 1"):
        HandoffRecord.unpack(msgpack.packb({"version": 1}), fingerprint)
    with pytest.raises(TandemError, match="damaged"):
        HandoffRecord.unpack(record.pack()[:-9], fingerprint)


def test_a_small_pool_finishes_32_long_generations(cluster, colocated):
    requests = [make_request(10, max_tokens=100, first=first) for first in range(32)]
    for request in requests:
        cluster.submit(request)
    cluster.rng.seed(1)
    for _ in range(30_000):
        cluster.rng.choice(cluster.events())()
    cluster.settle()
    assert counters(cluster).preemptions > 10
    assert [cluster.answer(request) for request in requests] == list(map(colocated, requests))
