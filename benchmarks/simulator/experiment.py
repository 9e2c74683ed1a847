"""One way to use the GPUs, under the shifting traffic at one rate."""

from dataclasses import dataclass

from benchmarks.simulator.cluster import Cluster
from benchmarks.simulator.engine import Card
from benchmarks.simulator.traffic import (
    CHAT,
    DOCUMENTS,
    SHARE_WITHIN,
    WRITING,
    arrivals,
    is_within_limits,
)
from tandem.core.config import ServeConfig

PHASES = (WRITING, DOCUMENTS, CHAT)  # the first shift is the largest there is
PHASE_SECONDS = 120.0
_SETTLED = 0.75  # of an abridged phase; what comes after stands for the part that is left out


@dataclass(frozen=True)
class Setup:
    gpus: int
    prefill: int  # at launch; 0 is a colocated pool
    may_switch: bool = False
    token_budget: int = 8192

    def config(self) -> ServeConfig:
        """Every setup has the controller's watermarks and moves, so only the roles differ."""
        fixed = None if self.may_switch else self.prefill or None
        return ServeConfig(
            model="simulated",
            prefill=self.prefill,
            decode=self.gpus - self.prefill,
            min_prefill=fixed or 1,
            max_prefill=fixed,
            max_num_batched_tokens=self.token_budget,
        )


def sustains(
    card: Card, setup: Setup, rate: float, seconds: float = PHASE_SECONDS, seed: int = 0
) -> bool:
    """Whether enough requests meet both limits. Only so many seconds of each phase are run."""
    late_weight = (PHASE_SECONDS - _SETTLED * seconds) / (seconds - _SETTLED * seconds)
    allowed = (1 - SHARE_WITHIN) * rate * PHASE_SECONDS * len(PHASES)
    ended = missed = 0.0
    for job in Cluster(card, setup.config()).serve(arrivals(rate, PHASES, seconds, seed)):
        weight = late_weight if job.at % seconds >= _SETTLED * seconds else 1
        ended += weight
        if not is_within_limits(job.first - job.at, job.end - job.first, job.output):
            missed += weight
            if missed > 1.1 * allowed:  # no chance number of arrivals could make up for that
                return False
    return missed <= (1 - SHARE_WITHIN) * ended
