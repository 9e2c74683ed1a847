"""The masks of requests with a grammar. Other threads compute them, so no step hangs on one.

A row whose mask is late makes no token in that step, and sits out until the mask is there. Rows
with the same grammar share one job, so a slow grammar takes one thread and delays only them.
"""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache

from llguidance import LLExecutor, LLTokenizer

from tandem.engine.sequence import Sequence
from tandem.text.structured_output.grammar_state import GrammarState, compute_masks

# A step waits for masks while its forward pass runs, and then for a grace of about this long.
_GRACE_SECONDS = 0.002
_GRACE_SHARE = 0.1  # of its time so far, if that is more
_MASK_SECONDS = 0.0001  # and this for each mask, which is what an ordinary one takes

_STARTS_AT_ONCE = 16  # of one grammar, which is compiled for each
_POLL_SECONDS = 0.0002


@dataclass(eq=False)
class _Family:
    """The running sequences of one grammar."""

    starting: Future[None] | None = None  # the job that takes in new members
    is_slow: bool = False  # its last job overran the grace, so the next gets none, and no drafts


@dataclass(eq=False)
class _Follower:
    """While its job runs, only that job changes it."""

    family: _Family
    guide: GrammarState
    job: Future[None] | None = None
    length: int = -1  # of the sequence, when the masks were ordered
    news: list[int] = field(default_factory=list)  # output that the guide has not seen
    drafts: list[int] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)  # the next token's, then one after each draft
    has_failed: bool = False  # the grammar went past llguidance's limits

    def order(self, sequence: Sequence, drafts: list[int]) -> bool:
        """Returns whether there is anything to compute."""
        self.news = sequence.tokens[max(self.length, sequence.request.prompt_length) :]
        self.masks = self.masks[: self.length == len(sequence.tokens)]
        self.length, self.drafts = len(sequence.tokens), [] if self.family.is_slow else drafts
        return bool(self.drafts or not self.masks)

    def tries_next_draft(self) -> bool:
        return bool(self.drafts) and self.guide.try_draft(self.drafts.pop(0), self.masks[-1])


class GrammarManager:
    def __init__(self, load_vocabulary: Callable[[], LLTokenizer | None]) -> None:
        self.vocabulary = cache(load_vocabulary)  # the first call holds the GIL for up to seconds
        self._families: dict[str, _Family] = {}
        self._followers: dict[Sequence, _Follower] = {}
        self._quick = ThreadPoolExecutor(4, "masks")
        self._slow = ThreadPoolExecutor(8, "grammars")
        self._of_thread = threading.local()

    def unready(self, running: Collection[Sequence]) -> set[Sequence]:
        """Those of the running sequences with a grammar that must sit out the next step."""
        if self._followers.keys() != running:
            self._regroup(running)
        newcomers: defaultdict[_Family, list[Sequence]] = defaultdict(list)
        for sequence, follower in self._followers.items():
            if follower.job is None:
                newcomers[follower.family].append(sequence)
        for family, sequences in newcomers.items():
            if not _unfinished([family.starting]):
                family.starting = self._start(sequences[:_STARTS_AT_ONCE])
        busy = {None, *_unfinished(f.job for f in self._followers.values())}
        return {sequence for sequence, follower in self._followers.items() if follower.job in busy}

    def wait_a_little(self) -> None:
        """For an engine that has nothing else to do."""
        jobs = [follower.job or follower.family.starting for follower in self._followers.values()]
        wait(_unfinished(jobs), _GRACE_SECONDS, FIRST_COMPLETED)

    def masks(
        self, drafts: dict[Sequence, list[int]], began: float, is_busy: Callable[[], bool]
    ) -> dict[Sequence, list[bytes]]:
        """For as many of each sequence's slots as are ready in time. `began` is when the step was
        launched, and `is_busy` says whether its forward pass still runs."""
        groups: defaultdict[_Family, list[_Follower]] = defaultdict(list)
        for sequence, drafted in drafts.items():
            if (follower := self._followers[sequence]).order(sequence, drafted):
                groups[follower.family].append(follower)
        jobs, awaited, count = [], [], 0
        for family, group in groups.items():
            is_slow = family.is_slow
            count += _masks_ordered(group) * (not is_slow)
            jobs.append((self._slow if is_slow else self._quick).submit(self._timed, family, group))
            for follower in group:
                follower.job = jobs[-1]
            awaited += jobs[-1:] * (not is_slow)
        while is_busy() and wait(jobs, _POLL_SECONDS).not_done:
            pass
        grace = max(_GRACE_SECONDS, _GRACE_SHARE * (time.monotonic() - began))
        wait(awaited, grace + count * _MASK_SECONDS)
        ready = {sequence: list(self._followers[sequence].masks) for sequence in drafts}
        for sequence in drafts:
            sequence.grammar_failed = self._followers[sequence].has_failed
        return ready

    def _regroup(self, running: Iterable[Sequence]) -> None:
        families, followers = self._families, self._followers
        self._families, self._followers = {}, {}
        for sequence in running:
            grammar = sequence.request.grammar or ""
            family = self._families.setdefault(grammar, families.get(grammar) or _Family())
            self._followers[sequence] = followers.get(sequence) or self._follow(sequence, family)
        for grammar, family in families.items():
            if grammar not in self._families and family.starting:
                family.starting.cancel()

    def _follow(self, sequence: Sequence, family: _Family) -> _Follower:
        vocabulary = self.vocabulary()
        assert vocabulary is not None, "the request was refused otherwise"
        return _Follower(family, GrammarState(vocabulary, sequence.request))

    def _start(self, sequences: list[Sequence]) -> Future[None]:
        followers = [self._followers[sequence] for sequence in sequences]
        for sequence, follower in zip(sequences, followers, strict=True):
            follower.order(sequence, [])
        job = self._slow.submit(self._compute, followers)
        for follower in followers:
            follower.job = job
        return job

    def _timed(self, family: _Family, group: list[_Follower]) -> None:
        began, allowed = time.monotonic(), _GRACE_SECONDS + _masks_ordered(group) * _MASK_SECONDS
        self._compute(group)
        family.is_slow = time.monotonic() - began > 2 * allowed

    def _compute(self, followers: list[_Follower]) -> None:
        if not hasattr(self._of_thread, "executor"):  # one each, or slow masks would block others
            self._of_thread.executor = LLExecutor(min(len(os.sched_getaffinity(0)), 8))
        executor = self._of_thread.executor
        behind = [follower for follower in followers if not follower.masks]
        for follower in behind:
            follower.guide.accept_tokens(follower.news)
        masks = compute_masks([follower.guide for follower in behind], executor)
        for follower, mask in zip(behind, masks, strict=True):
            follower.has_failed = follower.guide.matcher.is_error()
            follower.masks.append(mask)

        going = drafting = [f for f in followers if f.drafts and not f.has_failed]
        while going := [f for f in going if f.tries_next_draft()]:
            masks = compute_masks([follower.guide for follower in going], executor)
            for follower, mask in zip(going, masks, strict=True):
                if follower.guide.matcher.is_error():
                    follower.drafts = []
                else:
                    follower.masks.append(mask)
        for follower in drafting:
            follower.guide.rollback_drafts()


def _masks_ordered(group: list[_Follower]) -> int:
    return sum(1 + len(follower.drafts) for follower in group)


def _unfinished(jobs: Iterable[Future[None] | None]) -> list[Future[None]]:
    found = []
    for job in filter(None, set(jobs)):
        if job.done():
            job.result()  # a bug of ours must not pass for a late mask
        else:
            found.append(job)
    return found
