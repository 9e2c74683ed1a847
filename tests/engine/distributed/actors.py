"""An actor of any layout without Ray. Its ranks are threads, or processes for a GPU."""

import multiprocessing
import os
import queue
import sys
import threading
import traceback
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tandem.core.config import EngineConfig
from tandem.core.output_tokens import unpack_top
from tandem.engine.distributed.channel import LOOPBACK, RankListener
from tandem.engine.distributed.follower import Follower
from tandem.engine.distributed.leader import connect_leader
from tandem.engine.setup import load_engine, load_rank
from tandem.engine.spec_resolution import prepare_spec
from tandem.text.input_processor import InputProcessor

_SECONDS = 240


@dataclass
class Answer:
    ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    tops: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)


class FollowerThread(Follower):
    def _exit(self, status):
        sys.exit()

    def _beat(self):
        with suppress(SystemExit):
            super()._beat()


def follow(channel, on_loaded=id):
    with suppress(SystemExit):
        follower = FollowerThread(channel)
        try:
            runner, pool, host_pool = load_rank(*follower.load_arguments, follower)
            on_loaded((follower.rank, pool))
            follower.follow(runner, pool, host_pool)
        except Exception as error:
            follower.fail(error)


def _run_rank(spec, rank, inbox, outbox):
    listener, parallel, leader = RankListener(LOOPBACK), spec.config.parallel, None
    outbox.put(listener.address)
    addresses = inbox.get()
    if rank % parallel.tensor:
        follow(listener.accept_leader())
        return
    try:
        if parallel.ranks > 1:
            leader = connect_leader(listener, addresses, rank, parallel)
            leader.on_step_wanted = lambda: inbox.put(())
        engine = load_engine(spec, parallel.ranks, leader, report=id)
        outbox.put(engine.longest_request)
        _serve(engine, inbox, outbox)
    except Exception as error:
        error.add_note(traceback.format_exc())
        outbox.put(error)
    if leader:
        leader.close()


def _serve(engine, inbox, outbox):
    """Like a worker, it sleeps until a message comes. One is requests, a function, or None."""
    scheduler, answers, left, busy = engine.scheduler, defaultdict(Answer), set(), False
    while True:
        with suppress(queue.Empty):
            if (message := inbox.get(block=not busy)) is None:
                return
            if callable(message):
                outbox.put(message(engine))
            else:
                left.update(scheduler.add(request) for request in message)
        for sequence in scheduler.admit():
            scheduler.start(sequence)
        generated = engine.step()
        busy = generated is not None
        for sequence, tokens in generated or ():
            answer = answers[tokens.request_id]
            answer.ids += tokens.ids
            answer.logprobs += tokens.logprobs
            answer.tops += map(unpack_top, tokens.tops)
            answer.prompt_logprobs = list(sequence.prompt_scores)
            if tokens.finish_reason:
                left.remove(sequence)
                if not left:
                    outbox.put(dict(answers))
                    answers.clear()


class Actor:
    def __init__(self, folder, expert_tokens=None, **settings):
        spec = prepare_spec(EngineConfig.checked(model=os.fspath(folder), **settings))
        self.spec = spec = replace(spec, expert_tokens=expert_tokens or {})
        spawn, parallel = multiprocessing.get_context("spawn"), spec.config.parallel
        on_gpu = spec.device == "cuda"
        start, box = (spawn.Process, spawn.Queue) if on_gpu else (threading.Thread, queue.Queue)
        boxes = [(box(), box()) for _ in range(parallel.ranks)]
        self._ranks = [
            start(target=_run_rank, args=(replace(spec), rank, *pair), daemon=True)
            for rank, pair in enumerate(boxes)
        ]
        for rank in self._ranks:
            rank.start()
        addresses = [_take(outbox) for _, outbox in boxes]
        for inbox, _ in boxes:
            inbox.put(addresses)
        self._groups = boxes[:: parallel.tensor]
        [longest] = {_take(outbox) for _, outbox in self._groups}
        renderer = spec.renderer()
        self.inputs = InputProcessor(renderer, media=spec.config)
        self.limits = renderer.limits(longest)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for inbox, _ in self._groups:
            inbox.put(None)
        for rank in self._ranks:
            rank.join(10)

    def generate(self, prompts, params, groups):
        """Each prompt goes to the attention group that `groups` has for it."""
        pairs = zip(prompts, params, strict=True)
        return self.run([self.inputs.completion(*pair, self.limits) for pair in pairs], groups)

    def run(self, requests, groups):
        answers = {}
        for group in set(groups):
            own = [request for request, g in zip(requests, groups, strict=True) if g == group]
            self._groups[group][0].put(own)
        for group in set(groups):
            answers |= _take(self._groups[group][1])
        return [answers[request.id] for request in requests]

    def ask(self, function):
        """Its result for each group's engine."""
        for inbox, _ in self._groups:
            inbox.put(function)
        return [_take(outbox) for _, outbox in self._groups]

    def stop_group(self, group):
        self._groups[group][0].put(None)


def _take(outbox):
    if isinstance(result := outbox.get(timeout=_SECONDS), Exception):
        raise result
    return result
