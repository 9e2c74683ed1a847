"""Real roles, engines and kernels in one thread. A seed decides what happens in which order."""

import random
from collections import defaultdict, deque
from dataclasses import replace
from functools import partial

from tandem.cluster.ingress.generation import Generation
from tandem.core.config import EngineConfig
from tandem.core.messages import Abort, Endpoint, PeerLost, Submit
from tandem.decode_actor.role import DecodeRole
from tandem.engine.setup import load_engine
from tandem.engine.spec_resolution import prepare_spec
from tandem.kvtransfer.kv_sender import KVSender
from tandem.kvtransfer.tickets import ObjectTicket
from tandem.kvtransfer.transports.base import Transfers
from tandem.kvtransfer.transports.object_store import ObjectStore
from tandem.prefill_actor.role import PrefillRole
from tests.engine.block_ownership import check_blocks, check_idle
from tests.helpers.stepwise_copies import StepwiseCopies


def make_engine(folder, overlap=False, **settings):
    config = EngineConfig(model=str(folder), **{"device": "cpu", "num_threads": 1} | settings)
    return replace(load_engine(prepare_spec(config)), overlap=overlap)


def run_alone(engine, requests):
    """Each one's tokens, their logprobs, and why it ended."""
    scheduler = engine.scheduler
    answers = {scheduler.add(request): [[], [], None] for request in requests}
    while scheduler.waiting or scheduler.admitted:
        for sequence in scheduler.admit():
            scheduler.start(sequence)
        for sequence, tokens in engine.step() or ():
            ids, logprobs, _ = answers[sequence]
            answers[sequence] = (
                [*ids, *tokens.ids],
                [*logprobs, *tokens.logprobs],
                tokens.finish_reason,
            )
    return list(answers.values())


def evict_to_host(engine):
    """Leaves an idle engine's cached blocks in its host tier alone, and noise in the device's."""
    pool, host = engine.scheduler.pool, engine.scheduler.kv_cache.host
    while host.is_copying or not host.make_spare(pool.available):
        host.wait_briefly()
        host.poll()
    pool.release(blocks := pool.allocate(pool.available))
    engine.pool.write(blocks, engine.pool.read(blocks) // 3)


class Direct(ObjectStore):
    """Reads the sender's pool at the moment of the pull, as CUDA IPC does."""

    def __init__(self, pool):
        super().__init__(pool, None, lambda read: read())

    def export(self, blocks):
        return ObjectTicket(partial(self._pool.read, blocks))


class Actor:
    def __init__(self, cluster, name, engine):
        self.cluster, self.name, self.engine = cluster, name, engine
        self.jobs, self.sequences = deque(), []
        self.copies = StepwiseCopies(engine).pending if engine.scheduler.kv_cache.host else []
        transport = Direct(engine.pool)
        self.transfers = Transfers([transport], self.jobs.append)
        self.endpoint = Endpoint(
            name, engine.fingerprint, engine.pool.num_blocks, self.transfers.addresses()
        )
        self.kv_sender = KVSender(engine, self, self.transfers, lambda: cluster.now)
        add = engine.scheduler.add

        def tracked(*args, **options):
            self.sequences.append(add(*args, **options))
            return self.sequences[-1]

        engine.scheduler.add = tracked

    def to_actor(self, actor, message):
        self.cluster.sent.append(message)
        self.cluster.links[self.name, actor].append(message)

    def to_ingress(self, ingress, message):
        self.cluster.links[self.name, "ingress"].append(message)

    def check(self):
        leases = self.kv_sender.leases.open.values()
        check_blocks(self.engine.scheduler, self.sequences, [b for x in leases for b in x.blocks])


class Cluster:
    def __init__(self, prefill_engine, decode_engine, seed=0, min_remote_prefill=0):
        self.rng, self.now = random.Random(seed), 0.0
        self.links, self.sent, self.generations = defaultdict(deque), [], {}
        self.prefill = p = Actor(self, "prefill", prefill_engine)
        self.decode = d = Actor(self, "decode", decode_engine)
        p.role = PrefillRole(p.engine, p, p.kv_sender)
        d.role = DecodeRole(d.name, d.engine, d, d.transfers, d.kv_sender, min_remote_prefill)
        self.alive = {"prefill": p, "decode": d}

    def submit(self, request, remote=True):
        self.generations[request.id] = Generation(request, None)
        prefill = self.prefill.endpoint if remote and "prefill" in self.alive else None
        self.links["ingress", "decode"].append(Submit(request, prefill))

    def abort(self, request):
        self.links["ingress", "decode"].append(Abort(request.id))

    def answer(self, request):
        generation = self.generations[request.id]
        return generation._ids, generation._logprobs, generation.finish_reason

    def kill(self, name):
        """What it had not yet delivered is lost with it."""
        del self.alive[name]
        for (sender, _), messages in self.links.items():
            if sender == name:
                messages.clear()
        for other in self.alive:
            self.links["ingress", other].append(PeerLost(name))

    def events(self):
        """All that could happen next. Each returns False if it had nothing to do."""
        events = [partial(self.deliver, *link) for link, mail in self.links.items() if mail]
        for actor in self.alive.values():
            events += [actor.role.step] + [lambda a=actor: a.jobs.popleft()()] * bool(actor.jobs)
            events += actor.copies
        return events

    def deliver(self, sender, receiver):
        message = self.links[sender, receiver].popleft()
        if receiver == "ingress":
            for tokens in message.tokens:
                assert self.generations[tokens.request_id].receive(tokens) is not None
        elif receiver in self.alive:
            self.alive[receiver].role.handle(message)

    def run_events(self, event=None):
        result = (event or self.rng.choice(self.events()))()
        for actor in self.alive.values():
            actor.check()
        return result is not False

    def run_until(self, condition):
        for _ in range(5000):
            if condition():
                return
            self.run_events()
        raise AssertionError("it never came to that")

    def settle(self):
        def is_quiet():
            events = self.events()
            self.rng.shuffle(events)
            return not any(map(self.run_events, events)) and len(self.events()) == len(self.alive)

        assert any(is_quiet() for _ in range(20_000)), "it spins"
        for actor in self.alive.values():
            check_idle(actor.engine.scheduler)
