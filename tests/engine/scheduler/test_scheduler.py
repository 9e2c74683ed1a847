"""The scheduler alone, against a fake device that knows what every KV slot holds."""

import random
import zlib
from collections import Counter
from dataclasses import replace

import pytest

from tandem.core.request import RequestLimits
from tandem.core.sampling_params import SamplingParams
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.scheduler.output import ModelRunnerOutput, RowStatus
from tandem.engine.scheduler.scheduler import Scheduler
from tandem.engine.sequence import SequenceStatus
from tests.cluster.simulation.fake_engine import FakeRunner
from tests.engine.block_ownership import check_blocks, check_idle
from tests.helpers.step_costs import small_budget

END = 0


def next_token(tokens):
    return zlib.crc32(bytes(tokens)) % 40


def expected_tokens(request):
    tokens = list(request.tokens)
    while len(tokens) < request.max_length:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.end_tokens:
            break
    return tokens


class CheckingRunner(FakeRunner):
    """Fails at the first wrong slot, where its base class only gives a wrong token."""

    def __init__(self, limits, rng):
        super().__init__(limits, rng)
        self.slots = {}

    def run(self, step):
        self.apply(step)
        rows = [self.rows[row] for row, _ in step.entries]
        generated = [self.advance(row, n) for row, (_, n) in zip(rows, step.entries, strict=True)]
        assert not any(generated[step.sampled :])
        taken = [self.take_blocks(row) for row in rows]
        reports = [[len(m), r.status, t, 0] for m, r, t in zip(generated, rows, taken, strict=True)]
        return ModelRunnerOutput(reports, generated, [[0.0] * len(tokens) for tokens in generated])

    def advance(self, row, count):
        size, generated = self.limits.block_size, []
        while count and row.status == RowStatus.RUNNING:
            for position in range(row.computed + 1):
                slot, context = (row.blocks[position // size], position % size), position + 1
                if position == row.computed:
                    self.slots[slot] = row.tokens[:context]
                assert self.slots[slot] == row.tokens[:context], "attended to foreign KV"
            row.computed, count = row.computed + 1, count - 1
            if row.computed == len(row.tokens):
                generated.append(next_token(row.tokens))
                row.tokens.append(generated[-1])
                if generated[-1] in row.request.end_tokens:
                    row.status = RowStatus.STOPPED
                elif len(row.tokens) == row.request.max_length:
                    row.status = RowStatus.AT_LENGTH
                elif self.rng.random() < 0.3:  # the next draft was wrong
                    break
        return generated


def make_request(prompt, max_tokens, ignore_eos=True, **fields):
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=ignore_eos)
    request = RequestLimits(40, frozenset([END]), 1000, 1000).make_request(prompt, params)
    return replace(request, **fields)


class EngineLoop:
    def __init__(self, limits, blocks, ratio=1.0, depth=2, seed=0):
        self.scheduler = Scheduler(limits, blocks, ratio)
        self.device = CheckingRunner(limits, random.Random(seed))
        self.depth = depth  # the most steps in flight
        self.outputs, self.sequences, self.steps, self.admissions = [], [], [], []

    def add(self, request):
        self.sequences.append(self.scheduler.add(request))
        return self.sequences[-1]

    def step(self):
        for sequence in self.scheduler.admit():
            self.admissions.append(sequence)
            self.scheduler.start(sequence)
        if step := self.scheduler.schedule():
            self.steps.append(step)
            self.outputs.append(self.device.run(step))
        check_blocks(self.scheduler, self.sequences)
        busy = bool(self.outputs)
        if busy and (not step or len(self.outputs) == self.depth):
            self.scheduler.update_from_output(self.outputs.pop(0))
            check_blocks(self.scheduler, self.sequences)
        return busy

    def finish(self):
        assert any(not self.step() for _ in range(5000)), "it spins"
        check_idle(self.scheduler)


def random_history(seed):
    rng = random.Random(seed)
    limits = BatchLimits(
        max_rows=rng.randint(1, 8),
        max_length=40,
        token_budget=rng.choice([1, 5, 16, 64]),
        block_size=rng.choice([1, 2, 4, 8]),
        width=rng.choice([1, 1, 2, 4]),
    )
    blocks = limits.blocks_for(40) + rng.choice([0, 1, 5, 30])
    loop = EngineLoop(limits, blocks, rng.choice([0.5, 0.9, 1]), rng.choice([1, 2]), seed)
    if target := rng.choice([None, 0.001, 0.03]):
        loop.scheduler.step_budget = small_budget(limits.token_budget, target)
    stems, aborted = [rng.choices(range(40), k=20) for _ in range(2)], set()
    for _ in range(80):
        if rng.random() < 0.25:
            prompt = rng.choice(stems)[: rng.randint(1, 20)] + [1] * rng.randrange(3)
            sender = {"priority": rng.choice([0, 0, 1]), "client": (rng.choice("ab"), "")}
            most = rng.randint(1, 40 - len(prompt))
            loop.add(make_request(prompt, most, rng.random() < 0.7, **sender))
        elif loop.sequences and rng.random() < 0.08:
            aborted.add(sequence := rng.choice(loop.sequences))
            loop.scheduler.end(sequence)
        else:
            loop.step()
    loop.finish()
    for sequence in loop.sequences:
        expected = expected_tokens(sequence.request)
        assert sequence.tokens == expected[: len(sequence.tokens) if sequence in aborted else None]
    return loop.scheduler.counters


@pytest.mark.parametrize("first_seed", [0, 250, 500, 750])
def test_random_histories_finish_with_the_right_tokens_and_every_block_back(first_seed):
    totals = Counter()
    for seed in range(first_seed, first_seed + 250):
        totals.update(vars(random_history(seed)))
    assert totals["preemptions"] > 100
    assert totals["prefix_cache_hits"] > 1000


def test_a_long_prompt_runs_in_chunks_beside_decoding_rows():
    loop = EngineLoop(BatchLimits(4, 100, 10, 4), 50, depth=1)
    loop.add(make_request([1, 2], 20))
    loop.step()
    loop.add(make_request([3] * 25, 1))
    loop.finish()
    assert [[count for _, count in step.entries] for step in loop.steps[:5]] == [
        [2],
        [1, 9],
        [1, 9],
        [1, 7],
        [1],
    ]
    chunks = [step.chunks for step in loop.steps[:5]]
    assert chunks == [((2, 2),), ((9, 9),), ((9, 18),), ((7, 25),), ()]


def test_prompts_that_arrive_together_share_their_prefix():
    loop = EngineLoop(BatchLimits(8, 100, 32, 4), 200, depth=1)
    for last in range(8):
        loop.add(make_request([5] * 32 + [last], 2))
    loop.finish()
    assert loop.scheduler.counters.prefix_cache_hits == 7 * 32


def test_the_victim_has_done_least_and_resumes_before_new_requests():
    loop = EngineLoop(BatchLimits(2, 100, 64, 4), 10)
    short, long, late = (loop.add(make_request([n] * n, 20)) for n in (3, 14, 4))
    loop.finish()
    assert loop.admissions[:4] == [short, long, short, late]
    assert not long.resumed


def test_the_ratio_keeps_room_for_running_requests_but_admits_a_lone_large_one():
    loop = EngineLoop(BatchLimits(4, 100, 100, 4), 10, ratio=0.5)
    large, small = loop.add(make_request([1] * 30, 3)), loop.add(make_request([2], 3))
    loop.step()
    assert (large.status, small.status) == (SequenceStatus.RUNNING, SequenceStatus.WAITING)
    loop.finish()


@pytest.mark.parametrize(("max_tokens", "admitted"), [(4, 4), (100, 2)])
def test_the_ratio_keeps_no_more_than_the_requests_may_still_generate(max_tokens, admitted):
    loop = EngineLoop(BatchLimits(4, 200, 200, 4), 50, ratio=0.5)
    for token in range(1, 5):
        loop.add(make_request([token] * 38, max_tokens))
    loop.step()
    assert loop.scheduler.admitted == admitted
    loop.finish()
    assert admitted < 4 or not loop.scheduler.counters.preemptions


def test_a_paused_row_waits_without_spinning_for_blocks_that_a_hand_off_holds():
    loop = EngineLoop(BatchLimits(2, 100, 100, 4), 4)
    reserved = loop.add(make_request([1] * 10, 2))
    assert list(loop.scheduler.admit()) == [reserved]
    growing = loop.add(make_request([2], 12))
    assert any(not loop.step() for _ in range(20))
    assert growing.paused
    loop.scheduler.end(reserved)
    loop.finish()
    assert growing.tokens == expected_tokens(growing.request)


def step_sizes(loop):
    return [sum(count for _, count in step.entries) for step in loop.steps]


@pytest.mark.parametrize(("target", "cap", "size"), [(0.04, 64, 16), (0.04, 12, 12), (1e-6, 64, 8)])
def test_time_limits_a_step_only_beside_streams_and_tokens_always_do(target, cap, size):
    loop = EngineLoop(BatchLimits(4, 200, cap, 4), 100, depth=1)
    loop.scheduler.step_budget = small_budget(cap, target)
    loop.add(make_request([1] * 70, 30))
    while not loop.steps or not loop.steps[-1].sampled:
        loop.step()
    assert step_sizes(loop)[0] == cap
    loop.steps.clear()
    loop.add(make_request([2] * 70, 1))
    loop.finish()
    assert step_sizes(loop)[:4] == [size] * 4


def test_time_limits_a_step_while_a_hand_off_may_bring_a_stream():
    loop = EngineLoop(BatchLimits(4, 200, 64, 4), 100, depth=1)
    loop.scheduler.step_budget = small_budget(64, 0.04)
    loop.sequences.append(loop.scheduler.admit_now(make_request([1] * 9, 9)))
    loop.add(make_request([2] * 70, 1))
    loop.step()
    assert step_sizes(loop) == [16]


def steps_to_first_token(loop, sequence):
    for steps in range(1, 500):
        loop.step()
        if len(sequence.tokens) > sequence.request.prompt_length:
            return steps
    raise AssertionError("it never got one")


def test_a_short_prompt_passes_long_ones_that_run_and_that_wait():
    loop = EngineLoop(BatchLimits(4, 400, 8, 16), 100, depth=1)
    for token in 1, 2, 3:
        loop.add(make_request([token] * 200, 1))
    loop.step()
    assert steps_to_first_token(loop, loop.add(make_request([4] * 6, 1))) <= 2
    loop.finish()


def test_a_flood_of_short_or_urgent_prompts_does_not_starve_a_long_one():
    loop = EngineLoop(BatchLimits(8, 400, 8, 16), 100, depth=1)
    for number in range(400):
        loop.add(make_request([number % 40, number // 40, 1, 1], 1, priority=-9))
    long = loop.add(make_request([1] * 80, 1, client=("other", "")))
    assert steps_to_first_token(loop, long) <= 10 + 4 * 80 // 8
    assert len(loop.scheduler.waiting) > 300


@pytest.mark.parametrize(
    "other", [{"client": ("10.0.0.2", "")}, {"client": ("", "user")}, {"name": "another request"}]
)
def test_beside_200_queued_requests_another_client_gets_the_next_free_row(other):
    loop = EngineLoop(BatchLimits(4, 100, 16, 4), 200)
    flood = [loop.add(make_request([n % 40] * 8, 20 + 9 * (n % 4))) for n in range(204)]
    for _ in range(5):
        loop.step()
    short = loop.add(make_request([1, 2, 3, 4], 4, **other))
    while not any(sequence.status is SequenceStatus.DONE for sequence in flood):
        loop.step()
    assert len(loop.scheduler.waiting) == 201
    assert steps_to_first_token(loop, short) <= 3


def test_the_lowest_priority_is_admitted_first_and_preempted_last():
    loop = EngineLoop(BatchLimits(2, 100, 64, 4), 10)
    late, long, short = (
        loop.add(make_request([n] * n, 20, priority=priority))
        for n, priority in ((4, 5), (14, 1), (3, -1))
    )
    loop.finish()
    assert loop.admissions[:4] == [short, long, long, late]
    assert not short.resumed
