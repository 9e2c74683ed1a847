"""The ways to spread a model's actors over the GPUs, and the estimated speed of each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tandem.commands.plan.fit import Machines
from tandem.commands.plan.rank_memory import RankMemory
from tandem.commands.plan.simulator.experiment import Limits
from tandem.commands.plan.simulator.workload import Turn
from tandem.commands.plan.speed import ActorSpeed
from tandem.engine.engine_spec import EngineSpec

_MIN_GAIN = 1.05  # for which a layout with more ranks, or with two roles, is preferred


@dataclass(frozen=True)
class Estimate:
    ttft_ms: float  # of a request that is alone, like the next
    itl_ms: float | None  # None for answers of one token
    requests_per_second: float  # within the limits; 0 if they are met at no rate
    output_tokens_per_second: float  # of those
    # With no limits, and --max-num-seqs requests at once on each actor. None for a split.
    batch_output_tokens_per_second: float | None


@dataclass(frozen=True)
class Layout:
    tensor_parallel_size: int
    prefill: int  # actors; with 0 the decode actors run the prompts too
    decode: int
    kv_tokens: int  # that the decode actors hold together
    estimate: Estimate


def estimate_layouts(
    spec: EngineSpec, memory: RankMemory, machines: Machines, turn: Turn, limits: Limits
) -> Iterator[Layout]:
    """The colocated one, and then the best split if there can be one."""
    ranks = spec.config.tensor_parallel_size
    replicas, request = machines.replicas(ranks), (turn.prompt, turn.output)
    speed = ActorSpeed.of(spec, machines.gpu, memory, [request])
    tokens, rows = memory.tokens_held(sum(request)), spec.limits.max_rows
    first, end = speed.run_at_once([request])
    gap = (end - first) / (turn.output - 1) if turn.output > 1 else 0
    is_possible = first <= limits.first_token and gap <= limits.gap

    rate = replicas * speed.colocated_rate(turn, limits) if is_possible else 0
    batch = replicas * rows * turn.output / speed.run_at_once([request] * rows)[1]
    estimate = Estimate(1e3 * first, 1e3 * gap or None, rate, rate * turn.output, batch)
    yield Layout(ranks, 0, replicas, replicas * tokens, estimate)
    if replicas == 1 or turn.output == 1:
        return

    prompts = speed.prefill_rate(turn, limits) if is_possible else 0
    outputs = speed.decode_rate(turn, limits)
    rates = {n: min(n * prompts, (replicas - n) * outputs) for n in range(1, replicas)}
    prefill = max(rates, key=rates.__getitem__)
    estimate = replace(
        estimate,
        requests_per_second=rates[prefill],
        output_tokens_per_second=rates[prefill] * turn.output,
        batch_output_tokens_per_second=None,
    )
    yield Layout(ranks, prefill, replicas - prefill, (replicas - prefill) * tokens, estimate)


def best_layout(layouts: Sequence[Layout]) -> Layout:
    """The first that comes near the highest rate within the limits, or if none meets them, near the
    highest throughput."""
    scores = [layout.estimate.requests_per_second for layout in layouts]
    if not any(scores):
        scores = [layout.estimate.batch_output_tokens_per_second or 0 for layout in layouts]
    pairs = zip(layouts, scores, strict=True)
    return next(layout for layout, score in pairs if _MIN_GAIN * score >= max(scores))
