"""The estimated speed of one actor, by simulation. A layout's actors are taken to add up."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from tandem.commands.plan.gpus import Gpu
from tandem.commands.plan.rank_memory import RankMemory
from tandem.commands.plan.roofline import Roofline
from tandem.commands.plan.simulator.experiment import ATTAINMENT, Experiment, Limits, Setup
from tandem.commands.plan.simulator.hardware import GpuProfile, Hardware
from tandem.commands.plan.simulator.workload import Arrival, Turn, poisson_times
from tandem.commands.plan.step_times import estimate_costs
from tandem.core.step_costs import StepWork
from tandem.engine.engine_spec import EngineSpec

Lengths = Sequence[tuple[int, int]]  # of requests' prompts and outputs

_RATE_SHARES = [0.96**step for step in range(63)]  # that are searched, of a steady load's rate
_MIN_REQUESTS, _LIFETIMES = 200, 3  # of a run, so that the batch has time to fill
_MIN_RATE = 0.002  # requests a second, below which the longest run has too few
_BURST_DEVIATIONS = 1.3  # a decode actor has room for its batch nine times in ten


@dataclass(frozen=True)
class _EqualRequests:
    turn: Turn

    def arrivals(self, rate: float, seconds: float) -> Iterator[Arrival]:
        return (Arrival(at, [self.turn]) for at in poisson_times(rate, seconds))


@dataclass(frozen=True)
class ActorSpeed:
    hardware: Hardware
    token_budget: int

    @classmethod
    def of(cls, spec: EngineSpec, gpu: Gpu, memory: RankMemory, lengths: Lengths) -> "ActorSpeed":
        """For requests of about these lengths."""
        architecture, config, limits = spec.architecture, spec.config, spec.limits
        ranks, prompt = config.tensor_parallel_size, fmean(length for length, _ in lengths)
        context = prompt + fmean(output for _, output in lengths) / 2
        roofline = Roofline.of(architecture, config.quantization, config.kv_cache_dtype, ranks)
        is_quantized = config.kv_cache_dtype != "auto"
        profile = GpuProfile(
            estimate_costs(architecture, roofline, gpu, ranks, is_quantized, prompt, context),
            pool_tokens=max(memory.tokens_held(round(context)), *map(sum, lengths)),
            block_size=limits.block_size,
            token_bytes=memory.request_bytes(round(prompt)) // round(prompt),
            max_rows=limits.max_rows,
        )
        return cls(Hardware(profile, gpus=ranks), limits.token_budget)

    def run_at_once(self, lengths: Lengths) -> tuple[float, float]:
        """The seconds to the last request's first token and to the end, as through `tandem.LLM`."""
        quiet = replace(self.hardware, message_seconds=0, step_noise=0, stream_noise_seconds=0)
        cluster = Setup(chunk=self.token_budget).cluster(quiet, 1, Limits(3600, 3600))
        served = list(cluster.serve(Arrival(0, [Turn(*pair)]) for pair in lengths))
        return max(each.first for each in served), max(each.end for each in served)

    def colocated_rate(self, turn: Turn, limits: Limits) -> float:
        """The most requests a second, at random times, at which enough meet the limits."""
        rows = self._most_rows(turn, turn.prompt, limits)
        if not rows:
            return 0
        step = self._step_seconds(turn, turn.prompt, rows)
        return self._search(turn, limits, rows / turn.output / step, turn.output * step)

    def prefill_rate(self, turn: Turn, limits: Limits) -> float:
        """Likewise for an actor that only runs prompts."""
        size = self.token_budget
        step = StepWork(size, pairs=size * turn.prompt / 2, span=1)
        steady = size / self.hardware.profile.costs.seconds(step) / turn.prompt
        return self._search(Turn(turn.prompt, 1), limits, steady, limits.first_token)

    def decode_rate(self, turn: Turn, limits: Limits) -> float:
        """Likewise for one that only decodes. Its steps are all alike, and need no simulation."""
        most = self._most_rows(turn, 0, limits)
        rows = max(most - _BURST_DEVIATIONS * most**0.5, most / 4)
        return rows / turn.output / self._step_seconds(turn, 0, rows)

    def _step_seconds(self, turn: Turn, computed: int, rows: float) -> float:
        """Under a steady load, of whose prompts the actor has `computed` tokens each to do."""
        work = StepWork(rows, rows, rows * (turn.prompt + turn.output / 2))
        if count := rows * computed / turn.output:
            work = work._replace(tokens=rows + count, pairs=count * computed / 2, span=1)
        return self.hardware.profile.costs.seconds(work)

    def _most_rows(self, turn: Turn, computed: int, limits: Limits) -> float:
        """The largest steady batch that fits the pool and the limit on gaps, in sixteenths."""
        profile = self.hardware.profile
        most = min(profile.max_rows, profile.pool_tokens // (turn.prompt + turn.output // 2))
        if turn.output == 1:  # there are no gaps
            return most

        def is_too_slow(sixteenths: int) -> bool:
            return self._step_seconds(turn, computed, sixteenths / 16) > limits.gap

        return bisect_left(range(1, 16 * most + 1), True, key=is_too_slow) / 16

    def _search(self, turn: Turn, limits: Limits, steady: float, lifetime: float) -> float:
        """Random arrivals do no better than `steady` ones."""
        seconds = min(_LIFETIMES * lifetime, 4 * self.hardware.profile.max_rows / steady)
        load, gpus = _EqualRequests(turn), self.hardware.gpus
        experiment = Experiment(self.hardware, gpus, load, limits, seconds, _MIN_REQUESTS)
        rates = [rate for share in _RATE_SHARES if (rate := share * steady) >= _MIN_RATE]

        def sustains(rate: float) -> bool:
            return experiment.run(Setup(), rate).within >= ATTAINMENT

        failed, probe = -1, 3  # most answers are near the top
        while probe < len(rates) and not sustains(rates[probe]):
            failed, probe = probe, 2 * probe + 1
        index = bisect_left(rates, True, failed + 1, min(probe, len(rates)), key=sustains)
        return rates[index] if index < len(rates) else 0
