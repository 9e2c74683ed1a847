"""The work that the cluster has done lately, from its actors' counters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tandem.cluster.common.messages import ActorSnapshot

_MIN_RATE, _MAX_RATE = 1.5, 25  # prompts a second; they bound the time of an average
_MIN_ENDED = 0.4  # requests that end, for each that starts


class Work(NamedTuple):
    """All fields but the last are those of `StepTotals`."""

    prompts: float = 0
    prompt_tokens: float = 0
    prompt_pairs: float = 0
    long_prompts: float = 0
    long_tokens: float = 0
    long_pairs: float = 0
    decode_rows: float = 0
    decode_keys: float = 0
    running: float = 0  # requests that decode; over a time, by how many they have grown

    @property
    def all_prompts(self) -> float:
        return self.prompts + self.long_prompts


@dataclass(frozen=True)
class _Average:
    """Over the time that so many prompts take."""

    prompts: int
    sums: Work = field(default_factory=Work)  # older work counts for less, and so do its seconds
    seconds: float = 1e-9

    def after(self, new: Sequence[float], elapsed: float) -> "_Average":
        rate = min(max(self.sums.all_prompts / self.seconds, _MIN_RATE), _MAX_RATE)
        kept = math.exp(-elapsed * rate / self.prompts)
        sums = Work(*(kept * old + added for old, added in zip(self.sums, new, strict=True)))
        return _Average(self.prompts, sums, kept * self.seconds + elapsed)


@dataclass(frozen=True)
class Traffic:
    at: float
    last_busy: float
    recent: _Average = _Average(100)
    lasting: _Average = _Average(1000)  # for the share of long prompts, which may be rare
    counted: dict[str, Work] = field(default_factory=dict)  # each actor's totals

    @property
    def per_second(self) -> Work:
        work = Work(*(amount / self.recent.seconds for amount in self.recent.sums))
        lasting = self.lasting.sums
        scale = work.all_prompts / max(lasting.all_prompts, 1e-9)
        # Outputs trail their prompts. While requests pile up, theirs are still to come.
        ended = max(1 - work.running / max(work.all_prompts, 1e-9), _MIN_ENDED)
        return work._replace(
            decode_rows=work.decode_rows / min(ended, 1),
            decode_keys=work.decode_keys / min(ended, 1),
            long_prompts=scale * lasting.long_prompts,
            long_tokens=scale * lasting.long_tokens,
            long_pairs=scale * lasting.long_pairs,
        )

    def after(self, actors: Sequence[ActorSnapshot], now: float) -> "Traffic":
        counted = {actor.id: _totals_of(actor) for actor in actors}
        known = [(work, self.counted[a]) for a, work in counted.items() if a in self.counted]
        new = [sum(w[i] - before[i] for w, before in known) for i in range(len(Work._fields))]
        recent, lasting = (each.after(new, now - self.at) for each in (self.recent, self.lasting))
        return Traffic(now, now if any(new) else self.last_busy, recent, lasting, counted)


def _totals_of(actor: ActorSnapshot) -> Work:
    report = actor.status.report
    totals = (getattr(report.steps, name) for name in Work._fields[:-1])
    return Work(*totals)._replace(running=report.running * (actor.status.role == "decode"))
