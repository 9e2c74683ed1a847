"""The masks of requests with a grammar. Other threads compute them, so no step hangs on one.

A row whose mask is late makes no token in that step, and sits out until the mask is there.
"""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache

from llguidance import LLTokenizer

from tandem.engine.sequence import Sequence
from tandem.text.guide import Guide

# A step waits for masks while its forward pass runs, and then for the longer of these.
_GRACE_SECONDS = 0.002
_GRACE_SHARE = 0.1  # of its time so far

_POLL_SECONDS = 0.0002


@dataclass(eq=False)
class _Follower:
    guide: Guide
    job: Future[None] | None = None  # while it runs, it alone touches the guide
    length: int = -1  # of the sequence, when the masks were ordered
    masks: list[bytes] = field(default_factory=list)  # the next token's, then one after each draft
    is_slow: bool = True  # its last job took longer than the grace, so it is not waited for

    def compute(self, tokens: list[int], drafts: list[int]) -> None:
        began = time.thread_time()
        if not self.masks:
            self.masks.append(self.guide.mask_after(tokens))
            is_first, self.is_slow = not tokens, time.thread_time() - began > _GRACE_SECONDS
            self.is_slow &= not is_first  # that included the compilation
        if not self.is_slow:
            for mask in self.guide.masks_along(self.masks[0], drafts):
                self.masks.append(mask)


class Guides:
    def __init__(self, load_vocabulary: Callable[[], LLTokenizer | None]) -> None:
        self.vocabulary = cache(load_vocabulary)  # the first call holds the GIL for up to seconds
        self._followers: dict[Sequence, _Follower] = {}
        self._quick = ThreadPoolExecutor(4, "masks")
        self._slow = ThreadPoolExecutor(4, "grammars")

    def unready(self, running: Iterable[Sequence]) -> set[Sequence]:
        """Those of the running sequences with a grammar that must sit out the next step."""
        self._followers = {s: self._followers.get(s) or self._follow(s) for s in running}
        return {s for s, follower in self._followers.items() if _is_running(follower.job)}

    def wait_a_little(self) -> None:
        """For an engine that has nothing else to do."""
        wait(_jobs(self._followers.values()), _GRACE_SECONDS, FIRST_COMPLETED)

    def masks(
        self, drafts: dict[Sequence, list[int]], began: float, is_busy: Callable[[], bool]
    ) -> dict[Sequence, list[bytes]]:
        """For as many of each sequence's slots as are ready in time. `began` is when the step was
        launched, and `is_busy` says whether its forward pass still runs."""
        followers = {sequence: self._followers[sequence] for sequence in drafts}
        awaited = [follower for follower in followers.values() if not follower.is_slow]
        for sequence, follower in followers.items():
            self._order(follower, sequence, drafts[sequence])
        jobs = _jobs(awaited)
        while jobs and is_busy():
            wait(jobs[-1:], _POLL_SECONDS)
            jobs = [job for job in jobs if _is_running(job)]
        wait(jobs, max(_GRACE_SECONDS, _GRACE_SHARE * (time.monotonic() - began)))
        ready = {sequence: list(follower.masks) for sequence, follower in followers.items()}
        for sequence, follower in followers.items():
            sequence.grammar_failed = follower.guide.has_failed
        return ready

    def _follow(self, sequence: Sequence) -> _Follower:
        vocabulary = self.vocabulary()
        assert vocabulary is not None, "the request was refused otherwise"
        self._order(follower := _Follower(Guide(vocabulary, sequence.request)), sequence, [])
        return follower

    def _order(self, follower: _Follower, sequence: Sequence, drafts: list[int]) -> None:
        news = sequence.tokens[max(follower.length, sequence.request.prompt_length) :]
        follower.masks = follower.masks[: follower.length == len(sequence.tokens)]
        follower.length = len(sequence.tokens)
        if not follower.masks or (drafts and not follower.is_slow):
            threads = self._slow if follower.is_slow else self._quick
            follower.job = threads.submit(follower.compute, news, drafts)


def _jobs(followers: Iterable[_Follower]) -> list[Future[None]]:
    return [f.job for f in followers if f.job and _is_running(f.job)]


def _is_running(job: Future[None] | None) -> bool:
    if job and job.done():
        job.result()  # a bug of ours must not pass for a late mask
        return False
    return job is not None
