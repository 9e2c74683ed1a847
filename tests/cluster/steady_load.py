"""Clients that send request after request while a test does something to the server."""

import itertools
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai

from tandem import LLM, SamplingParams
from tests.cluster.server import eventually

CASES = [([seed + 1] * 80, {"seed": seed, "max_tokens": n}) for seed, n in enumerate([5, 60, 400])]


def answers_of(folder, device="cpu"):
    llm = LLM(str(folder), device=device, num_blocks=64, deterministic=True)

    def answer(prompt, fields):
        [output] = llm.generate(prompt, SamplingParams(ignore_eos=True, **fields))[0].outputs
        return list(zip(output.token_ids, output.token_logprobs, strict=True))

    return [answer(*case) for case in CASES]


class SteadyLoad:
    """Each answer must be wholly that of one of the models, whose `answers_of` are given. Leaving
    the block raises the first error that a client met."""

    def __init__(self, client, *models, may_be_refused=False):
        self._client, self._models, self._may_be_refused = client, models, may_be_refused
        self._stop, self._pool = threading.Event(), ThreadPoolExecutor(len(CASES))
        self.served_by = []  # the index of the model, for each answer
        self.longest_wait = 0

    def __enter__(self):
        logging.getLogger("httpx").setLevel(logging.WARNING)  # or a line for each request
        self._clients = [self._pool.submit(self._run, first) for first in range(len(CASES))]
        self.wait_for_answers()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for client in self._clients:
            client.result()

    def wait_for_answers(self):
        count = len(self.served_by) + 2 * len(CASES)
        eventually(lambda: len(self.served_by) >= count or any(c.done() for c in self._clients), 90)

    def wait_until_refused(self):
        eventually(lambda: all(client.done() for client in self._clients), 90)

    def _run(self, first):
        for number in itertools.count(first):
            (prompt, fields), began = CASES[number % len(CASES)], time.monotonic()
            try:
                stream = self._client.stream(prompt, **fields)
                answer = [next(stream)]
            except openai.InternalServerError as error:
                if self._may_be_refused and error.code == "shutting_down":
                    return
                raise
            self.longest_wait = max(self.longest_wait, time.monotonic() - began)
            answer += stream
            self.served_by.append([m[number % len(CASES)] for m in self._models].index(answer))
            if self._stop.wait(0.2):
                return
