"""The ingress's logic, for what a real cluster cannot be made to do on cue."""

import asyncio
import random
import time
from dataclasses import replace

import pytest

from tandem.cluster.common.errors import Overloaded, Unavailable
from tandem.cluster.controller.policy.bounds import Held
from tandem.cluster.ingress.dispatcher import Dispatcher
from tandem.cluster.ingress.generation import Generation
from tandem.cluster.ingress.request_queue import Line
from tandem.cluster.ingress.request_stats import IngressTotals, absorb
from tandem.cluster.ingress.router import Router
from tandem.core.blocks import BlockPool, block_hash, landmarks
from tandem.core.messages import Abort, StepMessage
from tandem.core.request import Limits
from tandem.core.sampling import SamplingParams
from tandem.core.tokens import Tokens
from tests.cluster.snapshots import seen


def router_of(*actors, replicas=1):
    router = Router(random.Random(0), step_tokens=100, min_remote_prefill=20, replicas=replicas)
    for actor in actors:
        router.add(actor.info, actor.status)
    return router


def test_the_router_picks_the_most_room_and_the_shortest_queue_that_fit():
    router = router_of(
        seen("full", used=80),
        seen("promised", queued_tokens=1000),
        seen("out of rows", running=60),
        seen("roomy", used=50),
        seen("too small", blocks=60),
        seen("leaving", state="draining"),
        seen("busy", "prefill", queued_tokens=900),
        seen("calm", "prefill", queued_tokens=30),
        seen("too small as well", "prefill", blocks=2),
    )
    assert (router.decode_for(1000, ()).id, router.prefill_for(40, ()).id) == ("roomy", "calm")
    assert router_of(seen("only")).prefill_for(40, ()) is None


@pytest.mark.parametrize("others", [1, 500])
def test_a_cached_prefix_wins_until_its_actor_is_much_busier(others):
    router = router_of(*(seen(f"cold-{i}", "prefill") for i in range(others)))
    warm, marks = seen("warm", "prefill", queued_tokens=300), landmarks(range(400), 16)
    router.add(warm.info, warm.status)
    router.update("warm", warm.status, frozenset(mark for mark, _ in marks))
    assert router.prefill_for(400, marks).id == "warm"
    assert router.prefill_for(400, landmarks(range(1, 401), 16)).id != "warm"
    router.loads["warm"].queued_tokens = 400
    assert router.prefill_for(400, marks).id != "warm"
    router.remove("warm")
    assert not router._holders


def test_a_pools_landmarks_are_a_prompts_and_go_with_their_blocks():
    pool, tokens, digest = BlockPool(40), range(161), b""
    for index, block in enumerate(blocks := pool.allocate(40)):
        digest = block_hash(digest, tokens[4 * index : 4 * index + 4])
        pool.publish(block, digest, index + 1)
    marks = landmarks(tokens, 4)
    assert [depth // 4 for _, depth in marks][7:] == [8, 10, 12, 14, 16, 20, 24, 28, 32, 40]
    assert pool.landmarks == {mark for mark, _ in marks}
    pool.release(blocks)
    pool.allocate(30)
    assert pool.landmarks == {mark for mark, depth in marks if depth <= 40}


def fill(router, decode="d", prompts=(100, 100)):
    loads = router.loads
    return [router.enter(loads[decode], loads["p"], tokens, ()) for tokens in prompts]


def test_prompts_past_two_steps_of_work_wait_in_order_for_room_or_a_new_actor():
    router = router_of(seen("d"), seen("p", "prefill"))
    line, routes = Line(router), fill(router)
    assert all(line.holds(name, 100, ()) for name in ("first", "hung up", "second", "third"))
    line.leave("hung up")
    assert (line.held, list(line.released())) == (Held(3, 300), [])
    router.leave(routes[0])
    assert line.holds("late", 100, ())
    assert [name for name in line.released() if fill(router, prompts=[100])] == ["first"]
    router.add((new := seen("new", "prefill")).info, new.status)
    assert [name for name in line.released() if fill(router, prompts=[100])] == ["second", "third"]
    router.remove("p"), router.remove("new")
    assert (list(line.released()), line.held) == (["late"], Held())


def test_a_prompt_that_needs_no_prefill_actor_neither_waits_nor_makes_others_wait():
    router, marks = router_of(seen("d"), seen("p", "prefill")), landmarks(range(400), 16)
    router.update("d", router.loads["d"].status, frozenset(mark for mark, _ in marks))
    for _ in range(9):
        router.enter(router.loads["d"], router.loads["p"], 400, marks)
    assert not router.prefill_is_full
    fill(router)
    line = Line(router)
    assert not line.holds("short", 9, ()) and not line.holds("cached", 400, marks)
    assert line.holds("new", 400, landmarks(range(1, 401), 16))
    assert line.holds("with a tail past its last landmark", 440, landmarks(range(440), 16))


def test_neither_one_long_prompt_nor_one_full_decode_actor_holds_up_the_rest():
    router = router_of(seen("d"), seen("other"), seen("p", "prefill"))
    fill(router, prompts=[100_000])
    assert not router.prefill_is_full
    fill(router, prompts=[100])
    assert router.prefill_is_full
    router.update("d", seen("d", waiting=2).status)
    assert not router.prefill_is_full
    fill(router, "other", [100])
    assert router.prefill_is_full


def test_a_decode_actor_that_is_late_with_its_report_is_passed_over():
    router = router_of(seen("d"), seen("fuller", used=50), seen("p", "prefill"))
    fill(router)
    for is_late in False, True:
        router.second_passed()
        router.update("fuller", router.loads["fuller"].status)
        assert router.prefill_is_full != is_late
        assert router.decode_for(9, ()).id == ("fuller" if is_late else "d")
    router.update("d", router.loads["d"].status)
    assert router.prefill_is_full and router.decode_for(9, ()).id == "d"


def test_ingress_replicas_divide_the_work_that_may_be_under_way():
    router = router_of(seen("d"), seen("p", "prefill"), replicas=4)
    fill(router, prompts=[49])
    assert not router.prefill_is_full
    fill(router, prompts=[1])
    assert router.prefill_is_full


def start(limit=9):
    router, sent = router_of(seen("d")), []
    send = lambda _, message: sent.append(message)  # noqa: E731
    dispatcher = Dispatcher("i", router, send, IngressTotals(), limit, time.monotonic)
    request = Limits(10, frozenset(), 99, 99).make_request([1, 2], SamplingParams())
    return dispatcher, router, Generation(request, None), sent


@pytest.mark.parametrize("fault", ["routed", "pool that large"])
def test_a_request_that_cannot_be_routed_fails_at_once(fault):
    dispatcher, router, generation, _ = start()
    if fault == "routed":
        router.decode_for = lambda *_: 1 / 0
    generation.request = replace(generation.request, max_length=10**6)
    with dispatcher.running(generation), pytest.raises(Unavailable, match=fault):
        asyncio.run(asyncio.wait_for(generation.advance(), 1))


def test_a_request_past_the_limit_is_refused_until_another_ends():
    dispatcher, _, generation, _ = start(limit=1)
    for first in (dispatcher.running(generation), dispatcher.preparing(), dispatcher.preparing()):
        with first, pytest.raises(Overloaded):
            dispatcher.preparing().__enter__()


def test_a_repeat_is_dropped_and_a_contradiction_resumes_from_what_the_client_has():
    dispatcher, router, generation, sent = start()
    with dispatcher.running(generation):
        first = sent[0].request.id
        for index, token in [(0, 5), (0, 5), (0, 6)]:
            dispatcher.receive("d", StepMessage((Tokens(first, index, [token], [0.0], None),)))
        asyncio.run(generation.advance())
        assert generation.take().token_ids == [5]
        assert sent[1] == Abort(first)
        assert (sent[2].request.tokens, sent[2].request.prompt_length) == ((1, 2, 5), 2)
    assert sent[3:] == [Abort(sent[2].request.id)]
    assert router.loads["d"].queued_tokens == 0


def test_an_old_copy_of_the_counts_lowers_none():
    ledger = {"a": {("x", ""): 5}}
    absorb(ledger, {"a": {("x", ""): 3, ("y", ""): 1}, "b": {("x", ""): 2}})
    assert ledger == {"a": {("x", ""): 5, ("y", ""): 1}, "b": {("x", ""): 2}}


def test_each_choice_counts_as_a_request_unless_the_ingress_is_idle():
    dispatcher, _, generation, _ = start()
    most = dispatcher._max_requests
    dispatcher.require_room(most + 1)
    with dispatcher.running(generation):
        dispatcher.require_room(most - 1)
        with pytest.raises(Overloaded):
            dispatcher.require_room(most)
