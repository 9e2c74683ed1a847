"""The ingress's logic, for what a real cluster cannot be made to do on cue."""

import asyncio
from types import SimpleNamespace

import pytest

from tandem.cluster import dispatcher as dispatching
from tandem.cluster.generation import Generation
from tandem.cluster.metrics import Metrics
from tandem.cluster.router import Load, Unavailable, route
from tandem.core.blocks import BlockCounts
from tandem.core.fingerprint import Fingerprint
from tandem.core.messages import Abort, ActorReport, Counters, Endpoint, StepMessage, Tokens
from tandem.core.request import Limits
from tandem.core.sampling import SamplingParams


def load(role, name, blocks=10, used=0, queued=0):
    endpoint = Endpoint(name, Fingerprint(16, "", "", "", "", "", ""), blocks, {})
    report = ActorReport(0, 0, BlockCounts(blocks, blocks - used, 0, used), Counters(), {})
    return Load(role, endpoint, report, queued)


def test_the_router_picks_the_most_room_and_the_shortest_queue_that_fit():
    loads = [
        load("decode", "full", used=8),
        load("decode", "promised", queued=100),
        load("decode", "roomy", used=5),
        load("decode", "too small", blocks=6),
        load("prefill", "busy", queued=900),
        load("prefill", "calm", queued=30),
        load("prefill", "too small", blocks=2),
    ]
    assert [chosen.endpoint.id for chosen in route(loads, 40, 100)] == ["roomy", "calm"]
    assert route(loads[:4], 40, 100)[1] is None


def start():
    async def no_actors():
        return []

    dispatcher, sent = dispatching.Dispatcher(no_actors, Metrics("model")), []
    dispatcher.loads["d"] = load("decode", "d")
    dispatcher._links["d"] = SimpleNamespace(send=sent.append)
    request = Limits(10, frozenset(), 99, 99).make_request([1, 2], SamplingParams())
    return dispatcher, Generation(request, None), sent


def test_a_request_of_the_longest_allowed_length_can_go_to_any_decode_actor():
    async def scenario():
        dispatcher, _, _ = start()
        dispatcher.loads["larger"], dispatcher._ready = load("decode", "larger", 11, used=11), True
        decode, _ = route(dispatcher.loads.values(), 1, dispatcher.pool_tokens())
        assert decode.endpoint.id == "d"

    asyncio.run(scenario())


def test_a_router_that_raises_fails_the_request_at_once(monkeypatch):
    monkeypatch.setattr(dispatching, "route", lambda *_: 1 / 0)

    async def scenario():
        dispatcher, generation, _ = start()
        with dispatcher.running(generation), pytest.raises(Unavailable, match="routed"):
            await asyncio.wait_for(generation.next(), 1)

    asyncio.run(scenario())


def test_a_repeat_is_dropped_and_a_contradiction_resumes_from_what_the_client_has():
    async def scenario():
        dispatcher, generation, sent = start()
        with dispatcher.running(generation):
            first = sent[0].request.id
            for index, token in [(0, 5), (0, 5), (0, 6), (1, 7)]:
                dispatcher._receive("d", StepMessage((Tokens(first, index, [token], [0.0], None),)))
            assert (await generation.next()).token_ids == [5]
            assert sent[1] == Abort(first)
            assert (sent[2].request.tokens, sent[2].request.prompt_length) == ((1, 2, 5), 2)
        assert sent[3:] == [Abort(sent[2].request.id)]
        assert dispatcher.loads["d"].queued_tokens == 0

    asyncio.run(scenario())
