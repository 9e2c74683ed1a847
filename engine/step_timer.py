"""Measures steps, and predicts from them how long those in flight should take."""

import math
from collections import deque
from dataclasses import dataclass
from operator import attrgetter

from tandem.core.config import DeviceName
from tandem.engine.scheduler.output import SchedulerOutput
from tandem.engine.sequence import Sequence
from tandem.models.architecture import Architecture

# Multiply-adds a second, until a step has been measured. Any real device is faster.
_ASSUMED_RATES = {"cpu": 1e9, "cuda": 1e12}


@dataclass(frozen=True)
class StepWork:
    """Counts a step's multiply-adds, roughly. Only their ratio to other steps' matters."""

    per_token: int = 1  # in the layers' matrices
    per_logits: int = 0  # in the LM head
    per_key: int = 0  # in attention, for each position that a token sees
    min_tokens: int = 1  # fewer take as long, since the weights must be read

    @classmethod
    def of(cls, architecture: Architecture, min_tokens: int) -> "StepWork":
        c, latent = architecture.config, architecture.latent
        width = c.num_attention_heads * (latent.rank if latent else c.head_size)
        return cls(
            per_token=sum(map(architecture.active_parameters, range(c.num_hidden_layers))),
            per_logits=c.vocab_size * c.hidden_size,
            per_key=2 * width * c.num_hidden_layers,
            min_tokens=min_tokens,
        )

    def count(self, step: SchedulerOutput, sequences: list[Sequence]) -> int:
        """`sequences` are those of the entries, just after the step was scheduled."""
        decodes = step.decodes
        tokens = decodes * step.width
        keys = step.width * sum(map(attrgetter("computed"), sequences[:decodes]))
        for (_, count), sequence in zip(step.entries[decodes:], sequences[decodes:], strict=True):
            tokens += count
            keys += count * (len(sequence.tokens) - sequence.unscheduled - count // 2)
        logits = step.sampled * step.width + sum(scored for _, scored, _ in step.prompt_logprobs)
        return (
            max(tokens, self.min_tokens) * self.per_token
            + max(logits, self.min_tokens) * self.per_logits
            + keys * self.per_key
        )


class StepTimer:
    """Steps end in the order in which they begin. Any thread may ask for `expected_seconds`."""

    def __init__(self, work: StepWork | None = None, device: DeviceName = "cpu") -> None:
        self._work = work or StepWork()
        self._assumed_rate = _ASSUMED_RATES[device]
        self._in_flight: deque[tuple[int, int, float]] = deque()  # own work, span's work, its start
        self._own_start = 0.0  # of the step that began last
        self._rates: dict[int, float] = {}  # the latest, by the power of two of the span's work

    def begin(self, step: SchedulerOutput, sequences: list[Sequence], now: float) -> None:
        """A step may wait behind the one before it, so the two are then timed as one span."""
        work = self._work.count(step, sequences)
        if self._in_flight:
            self._in_flight.append((work, self._in_flight[-1][0] + work, self._own_start))
        else:
            self._in_flight.append((work, work, now))
        self._own_start = now

    def end(self, now: float) -> None:
        _, work, start = self._in_flight.popleft()
        self._rates[work.bit_length()] = work / (now - start) if now > start else math.inf

    def expected_seconds(self) -> float:
        """For the steps in flight, at the rate of the measured step that is nearest in size."""
        work, rates = sum(own for own, _, _ in list(self._in_flight)), self._rates.copy()
        if not rates:
            return work / self._assumed_rate
        return work / rates[min(rates, key=lambda size: abs(size - work.bit_length()))]
