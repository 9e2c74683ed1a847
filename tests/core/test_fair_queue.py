"""Who is next: by priority, and in turns among addresses, users and requests."""

import random
from itertools import count
from types import SimpleNamespace

import pytest

from tandem.core.fair_queue import FairQueue

NUMBERS = count()


def add(queue, label, times=1, address="a", user="", name=None, priority=0, length=1):
    for _ in range(times):
        number = next(NUMBERS)
        sender = SimpleNamespace(
            priority=priority, client=(address, user), name=name or str(number)
        )
        queue.add((label, number), sender, length)


def serve(queue, times):
    labels = ""
    for _ in range(times):
        queue.serve(item := queue.first())
        labels += item[0]
    return labels


def test_one_clients_requests_go_in_order_of_priority_and_then_of_arrival():
    queue = FairQueue()
    add(queue, "z", priority=1)
    for label in "abcdefghijklmnopqrst":
        add(queue, label)
    add(queue, "!", priority=-(2**63))
    assert serve(queue, 22) == "!abcdefghijklmnopqrstz" and not queue


def test_addresses_share_evenly_however_many_users_and_choices_they_have():
    queue = FairQueue()
    add(queue, "n", 128, name="one request")
    add(queue, "s", 2)
    add(queue, "u", 9, user="u")
    add(queue, "B", 9, address="b")
    assert serve(queue, 14) == "nBuBsBuBsBuBnB"


def test_a_newcomer_goes_before_the_client_that_was_served_last():
    queue = FairQueue()
    add(queue, "a", 200)
    serve(queue, 3)
    add(queue, "b", address="b")
    assert serve(queue, 2) == "ba"


def test_a_stream_of_newcomers_does_not_starve_a_client_that_waits():
    queue, labels = FairQueue(), ""
    add(queue, "a", 200)
    for number in range(50):
        add(queue, "b", address=str(number))
        labels += serve(queue, 1)
    assert "b" * 12 not in labels and labels.count("a") >= 5


@pytest.mark.parametrize("other", [{"address": "b"}, {"user": "b"}])
def test_a_flood_with_a_low_priority_leaves_another_client_every_eighth_turn(other):
    queue = FairQueue()
    add(queue, "f", 200, priority=-5)
    add(queue, "o", 9, **other)
    labels = serve(queue, 36)
    assert labels.startswith("fffffff") and labels.count("o") == 4


@pytest.mark.parametrize("seed", range(20))
def test_whatever_comes_and_leaves_the_rest_is_served_once_and_nothing_stays(seed):
    rng, queue, lengths = random.Random(seed), FairQueue(), {}
    for _ in range(300):
        if rng.random() < 0.55:
            key = rng.choice([0, 0, 1, -1]), rng.randint(1, 9)
            add(queue, "x", 1, rng.choice("ab"), rng.choice("uv"), rng.choice("nm"), *key)
            lengths[list(queue)[-1]] = key
        elif lengths:
            assert lengths[queue.shortest()] == min(lengths.values())
            assert queue.tokens == sum(length for _, length in lengths.values())
            item = rng.choice([queue.first(), queue.shortest(), rng.choice(list(lengths))])
            rng.choice([queue.serve, queue.discard])(item)
            del lengths[item]
    serve(queue, len(lengths))
    assert not (queue or queue.tokens or queue._by_length or queue._by_client._members)
