"""The ingress's logic, for what a real cluster cannot be made to do on cue."""

import asyncio
import random
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest

from tandem.cluster.common.errors import Overloaded, Unavailable
from tandem.cluster.common.messages import QueueStats
from tandem.cluster.common.metric_counts import merge_counts
from tandem.cluster.ingress.dispatcher import Dispatcher
from tandem.cluster.ingress.generation import Generation
from tandem.cluster.ingress.request_queue import RequestQueue
from tandem.cluster.ingress.request_stats import RequestStats
from tandem.cluster.ingress.router import Router
from tandem.core.block_hashes import block_hash, prefix_hashes
from tandem.core.messages import Abort, MigrationRequest, StepMessage
from tandem.core.output_tokens import Tokens
from tandem.core.request import RequestLimits
from tandem.core.sampling_params import SamplingParams
from tandem.core.stats import AdapterStats
from tandem.core.step_costs import StepWork
from tandem.engine.kv_cache.block_pool import BlockPool
from tests.cluster.snapshots import actor_snapshot

REQUEST = RequestLimits(10, frozenset(), 99, 99).make_request([1, 2], SamplingParams())


def router_of(*actors, replicas=1, by_cost=False):
    router = Router(random.Random(0), 100, 20, replicas, by_cost)
    for actor in actors:
        router.add(actor.info, actor.status)
    return router


def test_the_router_picks_the_most_room_and_the_shortest_queue_that_fit():
    router = router_of(
        actor_snapshot("full", used=80),
        actor_snapshot("promised", queued_tokens=1000),
        actor_snapshot("out of rows", running=60),
        actor_snapshot("roomy", used=50),
        actor_snapshot("too small", blocks=60),
        actor_snapshot("leaving", state="draining"),
        actor_snapshot("busy", "prefill", queued_tokens=900),
        actor_snapshot("calm", "prefill", queued_tokens=30),
        actor_snapshot("too small as well", "prefill", blocks=2),
    )
    assert (router.pick_decode(1000, ()).id, router.pick_prefill(40, ()).id) == ("roomy", "calm")
    assert router_of(actor_snapshot("only")).pick_prefill(40, ()) is None


@pytest.mark.parametrize("others", [1, 500])
def test_a_cached_prefix_wins_until_its_actor_is_much_busier(others):
    router = router_of(*(actor_snapshot(f"cold-{i}", "prefill") for i in range(others)))
    warm, hashes = (
        actor_snapshot("warm", "prefill", queued_tokens=300),
        prefix_hashes(range(400), 16),
    )
    router.add(warm.info, warm.status)
    router.update("warm", warm.status, {each: True for each, _ in hashes})
    assert router.pick_prefill(400, hashes).id == "warm"
    assert router.pick_prefill(400, prefix_hashes(range(1, 401), 16)).id != "warm"
    router.loads["warm"].queued_tokens = 400
    assert router.pick_prefill(400, hashes).id != "warm"
    router.remove("warm")
    assert not router._cached_on


@pytest.mark.parametrize("by_cost", [False, True])
@pytest.mark.parametrize(("running", "chosen"), [(8, "holder"), (9, "idle")])
def test_an_actor_that_holds_the_adapter_wins_until_it_is_busier(by_cost, running, chosen):
    held = AdapterStats(resident=frozenset({"a"}))
    holder = actor_snapshot("holder", used=20, running=running, adapters=held)
    router = router_of(holder, actor_snapshot("idle"), by_cost=by_cost)
    assert router.place(10, 20, (), "a")[0].id == chosen
    assert router.place(10, 20, (), "b")[0].id == "idle"


def test_a_prefix_that_one_actor_evicts_is_still_found_on_another():
    router = router_of(*(actor_snapshot(name, "prefill") for name in "abc"))
    hashes = prefix_hashes(range(400), 16)
    for name, is_cached in ("b", True), ("c", True), ("b", False), ("a", False):
        router.update(name, router.loads[name].status, {each: is_cached for each, _ in hashes})
    assert router.pick_prefill(400, hashes).id == "c"
    assert [load.cached_tokens(hashes) for load in router.loads.values()] == [0, 0, 384]
    router.forget_prefixes("c")
    assert not router._cached_on and not router.loads["c"].prefix_hashes


def test_a_pools_prefix_hashes_are_a_prompts_and_go_with_their_blocks():
    pool, tokens, digest = BlockPool(40), range(161), b""
    for index, block in enumerate(blocks := pool.allocate(40)):
        digest = block_hash(digest, tokens[4 * index : 4 * index + 4])
        pool.publish(block, digest, index + 1)
    hashes = prefix_hashes(tokens, 4)
    assert [depth // 4 for _, depth in hashes][7:] == [8, 10, 12, 14, 16, 20, 24, 28, 32, 40]
    assert pool.prefix_hashes.hashes == {each for each, _ in hashes}
    pool.release(blocks)
    pool.allocate(30)
    assert pool.prefix_hashes.hashes == {each for each, depth in hashes if depth <= 40}


def fill(router, decode="d", prompts=(100, 100)):
    loads = router.loads
    return [router.add_route(loads[decode], loads["p"], tokens, ()) for tokens in prompts]


def test_prompts_past_two_steps_of_work_wait_in_order_for_room_or_a_new_actor():
    router = router_of(actor_snapshot("d"), actor_snapshot("p", "prefill"))
    queue, routes = RequestQueue(router), fill(router)
    assert all(
        queue.enqueue_if_busy(name, REQUEST, 100, ())
        for name in ("first", "hung up", "second", "third")
    )
    queue.remove("hung up")
    assert (queue.queued, list(queue.dequeue_ready())) == (QueueStats(3, 300), [])
    router.remove_route(routes[0])
    assert queue.enqueue_if_busy("late", REQUEST, 100, ())
    assert [name for name in queue.dequeue_ready() if fill(router, prompts=[100])] == ["first"]
    router.add((new := actor_snapshot("new", "prefill")).info, new.status)
    assert [name for name in queue.dequeue_ready() if fill(router, prompts=[100])] == [
        "second",
        "third",
    ]
    router.remove("p"), router.remove("new")
    assert (list(queue.dequeue_ready()), queue.queued) == (["late"], QueueStats())


def test_a_prompt_that_needs_no_prefill_actor_neither_waits_nor_makes_others_wait():
    router, hashes = (
        router_of(actor_snapshot("d"), actor_snapshot("p", "prefill")),
        prefix_hashes(range(400), 16),
    )
    router.update("d", router.loads["d"].status, {each: True for each, _ in hashes})
    for _ in range(9):
        router.add_route(router.loads["d"], router.loads["p"], 400, hashes)
    assert not router.prefill_is_full
    fill(router)
    queue = RequestQueue(router)
    assert not queue.enqueue_if_busy("short", REQUEST, 9, ()) and not queue.enqueue_if_busy(
        "cached", REQUEST, 400, hashes
    )
    assert queue.enqueue_if_busy("new", REQUEST, 400, prefix_hashes(range(1, 401), 16))
    assert queue.enqueue_if_busy(
        "with a tail past its last prefix hash", REQUEST, 440, prefix_hashes(range(440), 16)
    )


def test_the_queue_goes_by_priority_and_client_and_lets_a_short_prompt_pass_long_ones():
    router = router_of(actor_snapshot("d"), actor_snapshot("p", "prefill"))
    queue, routes = RequestQueue(router), fill(router, prompts=[50_000, 50_000])
    for name in "flood 1", "flood 2", "flood 3":
        queue.enqueue_if_busy(name, REQUEST, 9000, ())
    queue.enqueue_if_busy("other", replace(REQUEST, client=("10.0.0.2", "")), 9000, ())
    for number in range(9):
        queue.enqueue_if_busy(number, REQUEST, 40, ())
    short = {name: fill(router, prompts=[40]) for name in queue.dequeue_ready()}
    assert list(short) == [0, 1, 2]  # a step's worth, so that the long ones keep their share

    queue.enqueue_if_busy("urgent", replace(REQUEST, priority=-1), 9000, ())
    for route in [*routes, *(route for [route] in short.values())]:
        router.remove_route(route)
    assert list(queue.dequeue_ready())[:4] == ["urgent", "other", "flood 1", "flood 2"]


def test_neither_one_long_prompt_nor_one_full_decode_actor_holds_up_the_rest():
    router = router_of(actor_snapshot("d"), actor_snapshot("other"), actor_snapshot("p", "prefill"))
    fill(router, prompts=[100_000])
    assert not router.prefill_is_full
    fill(router, prompts=[100])
    assert router.prefill_is_full
    router.update("d", actor_snapshot("d", waiting=2).status)
    assert not router.prefill_is_full
    fill(router, "other", [100])
    assert router.prefill_is_full


def test_a_decode_actor_that_is_late_with_its_report_is_passed_over():
    router = router_of(
        actor_snapshot("d"), actor_snapshot("fuller", used=50), actor_snapshot("p", "prefill")
    )
    fill(router)
    for is_late in False, True:
        router.second_passed()
        router.update("fuller", router.loads["fuller"].status)
        assert router.prefill_is_full != is_late
        assert router.pick_decode(9, ()).id == ("fuller" if is_late else "d")
    router.update("d", router.loads["d"].status)
    assert router.prefill_is_full and router.pick_decode(9, ()).id == "d"


def test_ingress_replicas_divide_the_work_that_may_be_under_way():
    router = router_of(actor_snapshot("d"), actor_snapshot("p", "prefill"), replicas=4)
    fill(router, prompts=[49])
    assert not router.prefill_is_full
    fill(router, prompts=[1])
    assert router.prefill_is_full


def start(limit=9):
    router, sent = router_of(actor_snapshot("d")), []
    send = lambda _, message: sent.append(message)  # noqa: E731
    dispatcher = Dispatcher("i", router, send, RequestStats(), limit, time.monotonic)
    request = RequestLimits(10, frozenset(), 99, 99).make_request([1, 2], SamplingParams())
    return dispatcher, router, Generation(request, None), sent


@pytest.mark.parametrize("fault", ["routed", "pool that large"])
def test_a_request_that_cannot_be_routed_fails_at_once(fault):
    dispatcher, router, generation, _ = start()
    if fault == "routed":
        router.place = lambda *_: 1 / 0
    generation.request = replace(generation.request, max_length=10**6)
    with dispatcher.running(generation), pytest.raises(Unavailable, match=fault):
        asyncio.run(asyncio.wait_for(generation.advance(), 1))


def test_a_request_past_the_limit_is_refused_until_another_ends():
    dispatcher, _, generation, _ = start(limit=1)
    for first in (dispatcher.running(generation), dispatcher.preparing(), dispatcher.preparing()):
        with first, pytest.raises(Overloaded):
            dispatcher.preparing().__enter__()


def test_a_choice_that_was_reserved_before_new_weights_does_not_run_on_them():
    dispatcher, _, generation, sent = start()
    with dispatcher.reserving([generation]):
        dispatcher.close(Unavailable("replaced"))
        dispatcher.reopen(1)
        with dispatcher.running(generation), pytest.raises(Unavailable, match="replaced"):
            asyncio.run(asyncio.wait_for(generation.advance(), 1))
    assert sent == []


def test_a_repeat_is_dropped_and_a_contradiction_resumes_from_what_the_client_has():
    dispatcher, router, generation, sent = start()
    with dispatcher.running(generation):
        first = sent[0].request.id
        for index, token in [(0, 5), (0, 5), (0, 6)]:
            dispatcher.receive("d", StepMessage((Tokens(first, index, [token], [0.0], None),)))
        asyncio.run(generation.advance())
        assert generation.take_ids() == [5]
        assert sent[1] == Abort(first)
        assert (sent[2].request.tokens, sent[2].request.prompt_length) == ((1, 2, 5), 2)
    assert sent[3:] == [Abort(sent[2].request.id)]
    assert router.loads["d"].queued_tokens == 0


def on_other_hardware(actor):
    endpoint = actor.info.endpoint
    endpoint = replace(endpoint, fingerprint=replace(endpoint.fingerprint, kernels="other"))
    return replace(actor.info, endpoint=endpoint), actor.status


def test_only_actors_with_equal_fingerprints_are_asked_for_each_others_kv():
    dispatcher, router, generation, sent = start()
    router.add(*on_other_hardware(actor_snapshot("idle", "prefill")))
    router.add((busy := actor_snapshot("busy", "prefill", queued_tokens=90)).info, busy.status)
    with dispatcher.running(generation):
        [first] = sent
        assert first.source.id == "busy"
        router.add(*on_other_hardware(actor_snapshot("target")))
        move = MigrationRequest(first.request.id, "target", is_running=True)
        dispatcher.receive("d", StepMessage(migrations=(move,)))
        assert sent[1] == Abort(first.request.id)
        assert (sent[2].source.id, sent[2].continues) == ("idle", None)


def test_a_request_is_not_blamed_for_actors_that_were_silent_before_it_came():
    dispatcher, router, generation, sent = start()
    with dispatcher.running(generation):
        for number in range(9):
            [lost], new = router.loads, actor_snapshot(str(number))
            router.add(new.info, new.status)
            assert dispatcher.actor_lost(lost, "silence") == 1
        assert len(sent) == 10 and not any(submit.suspect for submit in sent)


def test_an_old_copy_of_the_counts_lowers_none():
    counts_by_source = {"a": {("x", ""): 5}}
    merge_counts(counts_by_source, {"a": {("x", ""): 3, ("y", ""): 1}, "b": {("x", ""): 2}})
    assert counts_by_source == {"a": {("x", ""): 5, ("y", ""): 1}, "b": {("x", ""): 2}}


def test_each_choice_counts_as_a_request_unless_the_ingress_is_idle():
    dispatcher, _, generation, _ = start()
    limit = dispatcher._limit.limit
    dispatcher.require_room(limit + 1)
    with dispatcher.running(generation):
        dispatcher.require_room(limit - 1)
        with pytest.raises(Overloaded):
            dispatcher.require_room(limit)


def test_past_the_limit_a_client_with_few_requests_still_gets_in():
    dispatcher, _, _, _ = start(limit=128)

    def send(address, user=""):
        generation = Generation(replace(REQUEST, client=(address, user)), None)
        try:
            with dispatcher.preparing(address):
                pass
            running.enter_context(dispatcher.reserving([generation]))
        except Overloaded:
            return False
        running.enter_context(dispatcher.running(generation))
        return True

    with ExitStack() as running:
        assert sum(send("flood") for _ in range(200)) == 128
        assert sum(send("flood", f"made up {n}") for n in range(200)) == 8
        assert sum(send("other") for _ in range(200)) == 2
        assert sum(send(f"10.0.0.{n}") for n in range(200)) == 6
    assert not dispatcher._limit.in_flight and not dispatcher._limit._counts


def test_under_placement_by_cost_a_handed_off_first_token_waits_for_the_second():
    streams = {"running": 9, "decoding": StepWork(9, 9, 900)}
    actors = actor_snapshot("d", **streams), actor_snapshot("p", "prefill")
    router, sent = router_of(*actors, by_cost=True), []
    dispatcher = Dispatcher("i", router, lambda _, m: sent.append(m), RequestStats(), 9, lambda: 0)
    request = RequestLimits(10, frozenset(), 999, 999).make_request([1] * 900, SamplingParams())
    with dispatcher.running(generation := Generation(request, None)):
        [submit] = sent
        assert submit.source.id == "p"
        # After a failed hand-off on a GPU, the decode actor may compute another first token.
        for sender, index, token in ("d", 0, 5), ("p", 0, 4), ("d", 1, 6):
            assert not generation.can_advance
            tokens = Tokens(submit.request.id, index, [token], [0.0], None)
            dispatcher.receive(sender, StepMessage((tokens,)))
        asyncio.run(generation.advance())
        assert generation.take_ids() == [5, 6] and len(sent) == 1
