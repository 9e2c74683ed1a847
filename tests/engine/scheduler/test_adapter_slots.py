"""Who gets an adapter slot when there are too few."""

import random
from dataclasses import replace

import pytest

from tandem.core.request import RequestLimits
from tandem.core.sampling_params import SamplingParams
from tandem.engine.scheduler.adapter_slots import AdapterSlots
from tandem.engine.scheduler.waiting_queue import WaitingQueue
from tandem.engine.sequence import Sequence

REQUEST = RequestLimits(9, frozenset(), 99, 99).make_request([1, 2], SamplingParams())


class Rows:
    """A waiting queue in front of some rows, with the device's view of the slots."""

    def __init__(self, slots, rows):
        self.queue, self.rows = WaitingQueue(AdapterSlots(slots, rows)), rows
        self.running, self.device = [], {}

    def add(self, adapter, priority=0):
        request = replace(REQUEST, adapter=adapter, priority=priority)
        self.queue.add(sequence := Sequence(request, [1, 2]))
        return sequence

    def admit(self):
        queue = self.queue
        while len(self.running) < self.rows and (sequence := next(queue.candidates(), None)):
            queue.admit(sequence)
            self.running.append(sequence)
        self.device.update(queue.slots.take_loads())
        for sequence in self.running:
            assert self.device.get(queue.slots.slot_of(sequence), "") == sequence.request.adapter
        assert (len(queue), queue.tokens) == (len(list(queue)), 2 * len(list(queue)))

    def end(self, sequence):
        self.running = [each for each in self.running if each is not sequence]
        self.queue.discard(sequence)
        self.queue.release_slot(sequence)


def test_a_request_that_waits_for_a_slot_holds_up_no_other():
    rows = Rows(slots=2, rows=8)
    sequences = [rows.add(adapter) for adapter in ("a", "a", "b", "c", "", "a", "b")]
    rows.admit()
    assert [each.request.adapter for each in rows.running] == ["a", "a", "b", "", "a"]
    rows.end(sequences[2])
    rows.admit()
    assert rows.running[-1] is sequences[3] and list(rows.queue) == [sequences[6]]


@pytest.mark.parametrize("slots", [1, 3])
def test_endless_traffic_on_every_slot_starves_no_other_adapter(slots):
    rows = Rows(slots, rows=12)
    for number in range(12):
        rows.add(str(number % slots))
    rows.admit()
    late = rows.add("late")
    for number in range(24):
        rows.end(rows.running[0])
        rows.add(str(number % slots))
        rows.admit()
        if late in rows.running:
            return
    pytest.fail("it never ran")


def test_a_waiting_request_of_low_priority_keeps_no_slot_from_an_urgent_one():
    rows = Rows(slots=1, rows=2)
    rows.add("a"), rows.add("b", priority=5)
    rows.admit()
    rows.end(rows.running[0])  # b now has the slot
    urgent = rows.add("c", priority=-5)
    for _ in range(4):
        rows.add(""), rows.add("")
        rows.admit()
        if urgent in rows.running:
            return
        rows.end(rows.running[0])
    pytest.fail("it never ran")


@pytest.mark.parametrize("seed", range(30))
def test_no_slot_changes_under_a_request_and_all_get_their_turn(seed):
    rng = random.Random(seed)
    rows, alive = Rows(rng.randint(1, 4), rng.randint(1, 9)), []
    for _ in range(300):
        if alive and rng.random() < 0.45:
            rows.end(alive.pop(rng.randrange(len(alive))))
        else:
            alive.append(rows.add(rng.choice(["", *"abcdefg"])))
        rows.admit()
    for _ in alive:
        rows.end(rows.running[0])
        rows.admit()
    assert not (rows.queue or rows.running or rows.queue.slots.running)
