"""One experiment: whether a setup of GPUs sustains the shifting traffic at one rate."""

from dataclasses import dataclass

from benchmarks.simulator.cluster import Cluster
from benchmarks.simulator.engine import GpuProfile
from benchmarks.simulator.traffic import (
    CHAT,
    DOCUMENTS,
    SLO_ATTAINMENT,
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
        """Every setup has the controller's watermarks and migrations, so only the roles differ."""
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
    profile: GpuProfile, setup: Setup, rate: float, seconds: float = PHASE_SECONDS, seed: int = 0
) -> bool:
    """Whether enough requests meet both limits. Runs only `seconds` of each phase."""
    late_weight = (PHASE_SECONDS - _SETTLED * seconds) / (seconds - _SETTLED * seconds)
    allowed = (1 - SLO_ATTAINMENT) * rate * PHASE_SECONDS * len(PHASES)
    ended = missed = 0.0
    for request in Cluster(profile, setup.config()).serve(arrivals(rate, PHASES, seconds, seed)):
        weight = late_weight if request.at % seconds >= _SETTLED * seconds else 1
        ended += weight
        if not is_within_limits(
            request.first - request.at, request.end - request.first, request.output
        ):
            missed += weight
            if (
                missed > 1.1 * allowed
            ):  # even an unusually large number of arrivals cannot offset it
                return False
    return missed <= (1 - SLO_ATTAINMENT) * ended
