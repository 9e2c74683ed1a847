"""Promises 1 to 4 through random histories. TANDEM_HISTORIES=10000 runs more of them."""

import os
import random
from collections import Counter
from dataclasses import replace

import pytest

from tandem import SamplingParams
from tandem.cluster.common.errors import CrashesActors
from tandem.core.messages import Drain, MigrateRequests, ResetCache, SetHeadroom, SwitchRole
from tandem.core.request import RequestLimits
from tandem.engine.batch_limits import BatchLimits, GroupShape
from tandem.engine.kv_cache import state_group
from tandem.engine.kv_cache.cache_groups import CacheGroups
from tests.cluster.simulation.fake_engine import END, POISON, VOCAB, expected_answer, fake_engine
from tests.cluster.simulation.simulated_cluster import INGRESS, SimulatedCluster, answer
from tests.engine.simulation import make_engine
from tests.engine.test_one_answer import plain_answers
from tests.helpers.eagle3_heads import add_eagle3
from tests.helpers.mtp_heads import save_predictable_model
from tests.helpers.step_costs import size_steps

HISTORIES, BATCH = int(os.environ.get("TANDEM_HISTORIES", 200)), 200
LONGEST = 64


def inject_fault(cluster, rng):
    if not cluster.actors:
        return
    name, other = rng.choices(list(cluster.actors), k=2)
    actor, tell = cluster.actors[name], lambda message: cluster.send("controller", name, message)
    link = rng.choice([(name, other), (name, INGRESS), (INGRESS, name), *cluster.links])
    match rng.choice(["kill", "freeze", "thaw", "cut", "delay", "slow pull", "order", "other"]):
        case "kill":
            cluster.kill(name)
        case "freeze" if actor.frozen_at is None:
            actor.frozen_at = cluster.now
            cluster.tick(rng.choice([0, 9, 31]))
        case "freeze" | "thaw":
            for frozen in cluster.actors:
                cluster.thaw(frozen) if cluster.actors[frozen].frozen_at is not None else None
        case "cut" if link[0] != link[1] and link[0] not in ("ray", "controller"):
            cluster.cut(*link)
        case "delay":
            cluster.slow_links[link] = cluster.now + rng.choice([1, 5])
        case "slow pull":
            cluster.slow_links[name] = cluster.now + 31
            cluster.run_events(rng.choice([10, 60]))
            cluster.tick(30)
            for sender in cluster.actors.values():
                sender.core.kv_sender.leases.expire()
                sender.reuse_blocks()
        case "order":
            tell(
                rng.choice(
                    [
                        Drain(),
                        SwitchRole("prefill"),
                        SwitchRole("decode"),
                        MigrateRequests(),
                        MigrateRequests(9, other),
                    ]
                )
            )
        case _:
            tell(
                rng.choice(
                    [SetHeadroom(rng.choice([1, 30])), *[MigrateRequests()] * 2, ResetCache()]
                )
            )
            cluster.policy_state = (
                None if rng.random() < 0.3 else cluster.policy_state
            )  # a new controller


def play(cluster, rng, cases, hang_ups_in_loads=0):
    """`cases` are requests with their right answers, or with None if they crash any actor."""
    cluster.start_seconds, pending, hung_up = rng.choice([0, 2, 10]), {}, set()
    trouble = rng.choice([0.1, 0.4])
    for request, right in cases:
        pending[generation := cluster.submit(request)] = right
        for _ in range(30 if hang_ups_in_loads and rng.random() < hang_ups_in_loads else 0):
            cluster.run_events()
            if cluster.is_loading(generation):
                hung_up.add(generation)
                cluster.hang_up(generation)
                break
        for _ in range(2):
            cluster.run_events(rng.choice([0, 3, 10, 40]))
            if rng.random() < trouble:
                inject_fault(cluster, rng)
        for actor in [actor for actor in cluster.actors.values() if actor.scheduler.running]:
            cluster.send("controller", actor.name, MigrateRequests())
            cluster.run_events(rng.choice([5, 15, 40]))
        for actor in cluster.actors.values():
            if actor.copies and rng.random() < 0.2:
                actor.evict_to_host()
        if rng.random() < 0.15 and cluster.clients:
            hung_up.add(victim := rng.choice(list(cluster.clients)))
            cluster.hang_up(victim)
    cluster.settle()
    for generation, right in pending.items():
        ids, logprobs, _ = got = answer(generation)
        if generation.error:
            assert isinstance(generation.error, CrashesActors) and cluster.blamed[generation] > 1
            cluster.counts["poison failed" if right is None else "killed in quarantine"] += 1
        elif generation not in hung_up:
            assert got == right
        assert not ids or (ids, logprobs) == (right[0][: len(ids)], right[1][: len(ids)])
    return cluster.counts


def agents_turns(rng):
    """A turn has the last one's prompt and answer, and some new tokens."""
    contexts, limits = [[]] * 5, RequestLimits(VOCAB, frozenset(), LONGEST, LONGEST)
    for _ in range(16):
        agent = rng.randrange(len(contexts))
        if not 0 < len(contexts[agent]) < LONGEST - 22:
            contexts[agent] = rng.choices(range(VOCAB), k=rng.randint(8, 30))
        prompt = contexts[agent] + rng.choices(range(VOCAB), k=2)
        request = limits.make_request(prompt, SamplingParams(max_tokens=rng.choice([1, 4, 20])))
        yield request, (right := expected_answer(request))
        contexts[agent] = prompt + right[0]


def with_mixed_layers(limits, rng):
    window = GroupShape(rng.choice([2, 7, 12]), rng.choice([1, 2]), rng.choice([1, 2]))
    groups, state_blocks = rng.choice(
        [
            ((GroupShape(), window), 0),
            ((GroupShape(),), rng.choice([3, 11])),
            ((GroupShape(window.window),), 0),
            ((GroupShape(), GroupShape(20), window), 2),
        ]
    )
    return replace(limits, groups=groups, state_blocks=state_blocks)


def run_history(seed, has_host_tier=False, is_mixed=False, has_groups=False):
    """With a host tier, the requests are the turns of a few agents, in pools too small for all."""
    rng = random.Random(seed)
    size, width = rng.choice([2, 4, 8]), rng.choice([1, 1, 3])
    limits = BatchLimits(rng.choice([2, 8]), LONGEST, rng.choice([5, 16, 64]), size, width)
    blocks, ratio = rng.choice([64, 80, 160, 240]) // size, rng.choice([0.7, 1])
    target = rng.choice([0.001, 0.03, 9])
    if has_host_tier:
        blocks = rng.choice([64, 80]) // size
    if is_mixed:
        limits = with_mixed_layers(limits, rng)
    one_request = CacheGroups(limits).most_taken(LONGEST)
    blocks = blocks * size * one_request // LONGEST

    def engine():
        slots = rng.choice([0, 16, 80, 400, 400]) * one_request // LONGEST if has_host_tier else 0
        made = fake_engine(limits, blocks, rng, ratio, rng.random() < 0.5, target, slots)
        if host := made.scheduler.kv_cache.host:
            host.min_waiting_length = rng.choice([0, 0, 0, 24, LONGEST])
        return made

    cluster = SimulatedCluster(
        rng,
        engine,
        repeats=rng.choice([0, 0.1]),
        block_size=size,
        prefill=rng.choice([0, 1, 1, 2]),
        decode=rng.choice([1, 2, 2, 3]),
        min_prefill=rng.choice([0, 1, 1]),
        max_actors=rng.choice([None, 6]),
        min_remote_prefill=rng.choice([0, 0, 8]),
        data_parallel_size=rng.choice([2, 3]) if has_groups else 1,
    )
    if has_host_tier:
        cluster.deaths_in_pulls = rng.choice([0, 0.2])
        return play(cluster, rng, agents_turns(rng), hang_ups_in_loads=0.2)
    stems, cases = [rng.choices(range(VOCAB), k=24) for _ in range(2)], []
    for _ in range(8):
        prompt = rng.choice(stems)[: rng.randint(1, 24)] + rng.choices(range(VOCAB), k=2)
        params = SamplingParams(max_tokens=rng.choice([1, 2, 12, 38, 38]), ignore_eos=seed % 2)
        request = RequestLimits(VOCAB, frozenset([END]), LONGEST, LONGEST).make_request(
            prompt, params
        )
        request = replace(request, priority=rng.choice([0, 0, -1]), client=(rng.choice("ab"), ""))
        if rng.random() < 0.02:
            cases.append((replace(request, tokens=(*prompt[:-1], POISON)), None))
        else:
            cases.append((request, expected_answer(request)))
    return play(cluster, rng, cases)


def run_batch(first, size=BATCH, **options):
    counts = Counter()
    for seed in range(first, first + size):
        try:
            counts.update(run_history(seed, **options))
        except Exception as error:
            error.add_note(f"in history {seed}")
            raise
    print(dict(counts))
    return counts


@pytest.mark.parametrize("first", range(0, HISTORIES, BATCH))
def test_restores_and_pulls_among_faults_lose_no_stream_or_block_and_change_no_answer(first):
    counts = run_batch(first, has_host_tier=True)
    paths = ["host_hits", "peer_hits", "prefix_pull_failures", "preemptions", "OfferPrefixes"]
    paths += ["died in a pull", "hung up in a load", "ResetCache", "migrations"]
    assert min(counts[path] for path in paths) >= 5, "the histories missed a path"


@pytest.mark.parametrize("first", range(0, HISTORIES, BATCH))
def test_crashes_delays_repeats_and_aborts_lose_no_stream_or_block_and_change_no_answer(first):
    counts = run_batch(first)
    paths = [
        "handoffs",
        "handoff_failures",
        "migrations",
        "preemptions",
        "replays",
        "SetQuarantine",
    ]
    paths += ["poison failed", "thawed after it was given up", "start", "stop", "switch", "move"]
    paths += ["watermark", "queued", "held"]
    assert min(counts[path] for path in paths) >= 5, "the histories missed a path"


@pytest.mark.parametrize("first", range(0, HISTORIES, BATCH))
def test_attention_groups_that_die_together_keep_the_promises(first):
    counts = run_batch(first, BATCH // 2, has_groups=True)
    paths = ["handoffs", "migrations", "replays", "poison failed", "stop", "switch", "drain"]
    assert min(counts[path] for path in paths) >= 5, "the histories missed a path"


@pytest.mark.parametrize("has_host_tier", [False, True])
@pytest.mark.parametrize("first", range(0, HISTORIES, BATCH))
def test_windows_and_states_keep_the_promises_among_faults(first, has_host_tier, monkeypatch):
    monkeypatch.setattr(state_group, "SNAPSHOT_INTERVAL", 8)
    counts = run_batch(first, has_host_tier=has_host_tier, is_mixed=True)
    paths = ["handoffs", "handoff_failures", "migrations", "preemptions", "replays", "device_hits"]
    paths += ["host_hits", "peer_hits", "PrefixFound", "died in a pull"] * has_host_tier
    assert min(counts[path] for path in paths) >= 5, "the histories missed a path"


@pytest.mark.parametrize("speculative", [None, "mtp", "eagle3"])
def test_with_real_kernels_migrations_replays_restores_and_pulls_change_no_bit(
    tmp_path, speculative
):
    save_predictable_model(tmp_path, noise=0.15)
    answers, counts = plain_answers(tmp_path), Counter()
    settings = {"block_size": 4, "num_blocks": 50, "max_num_seqs": 8, "speculative": speculative}
    settings |= add_eagle3(tmp_path) if speculative == "eagle3" else {}
    paths = ["migrations", "replays", "handoffs", "host_hits", "peer_hits"]
    for seed in range(60):  # only about every third history has a migration
        rng = random.Random(seed)

        def engine(rng=rng):
            sizes = {"max_num_batched_tokens": 33, "kv_offloading_size": rng.choice([0, 0.001])}
            size_steps(made := make_engine(tmp_path, rng.random() < 0.5, **sizes, **settings), 9)
            return made

        cluster = SimulatedCluster(rng, engine, block_size=4, decode=2)
        counts.update(play(cluster, rng, rng.sample(answers, 12)))
        if seed >= 11 and min(counts[path] for path in paths) >= 5:
            return
    pytest.fail(f"the histories missed a path: {counts}")
