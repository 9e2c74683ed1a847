"""The work that the cluster has done lately, from its actors' counters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tandem.cluster.common.messages import ActorSnapshot

# Work is averaged over the time that so many prompts take, within limits.
_PROMPTS, _MIN_SECONDS, _MAX_SECONDS = 100, 4.0, 60.0


class Work(NamedTuple):
    """The fields are those of `Counters`."""

    prompts: float = 0
    prefill_tokens: float = 0
    prompt_pairs: float = 0
    decode_rows: float = 0
    decode_keys: float = 0


@dataclass(frozen=True)
class Traffic:
    at: float
    last_busy: float
    sums: Work = field(default_factory=Work)  # older work counts for less, and so do its seconds
    seconds: float = 0
    counted: dict[str, Work] = field(default_factory=dict)  # each actor's totals

    @property
    def per_second(self) -> Work:
        return Work(*(amount / self.seconds for amount in self.sums)) if self.seconds else Work()

    def after(self, actors: Sequence[ActorSnapshot], now: float) -> "Traffic":
        counted = {
            actor.id: Work(*(getattr(actor.status.report.counters, name) for name in Work._fields))
            for actor in actors
        }
        known = [(work, self.counted[a]) for a, work in counted.items() if a in self.counted]
        new = [
            sum(after[i] - before[i] for after, before in known) for i in range(len(Work._fields))
        ]
        elapsed, prompts = now - self.at, self.per_second.prompts
        window = (
            min(max(_PROMPTS / prompts, _MIN_SECONDS), _MAX_SECONDS) if prompts else _MIN_SECONDS
        )
        kept = math.exp(-elapsed / window)
        sums = Work(*(kept * old + added for old, added in zip(self.sums, new, strict=True)))
        last_busy = now if any(new) else self.last_busy
        return Traffic(now, last_busy, sums, kept * self.seconds + elapsed, counted)
