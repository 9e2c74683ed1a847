"""Simulates the tokens a second of an expert-parallel node, from one rank's measured layers.

python -m benchmarks.simulator.node --gpu h800 [--record FILE]

The record has what `benchmarks.gpu.expert_parallel` measures without its copies. A step is all the
model's layers and its head. It is scaled to the other GPU, and for uneven experts, by the ratios
that `tandem plan` gives for that step. Dispatch and combine are added at the GPU's link rate.
"""

import argparse
import json
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt

from benchmarks.common.models import model_folder, shape_file
from tandem.commands.plan.collective_times import routed_layers
from tandem.commands.plan.expert_load import ExpertLoad
from tandem.commands.plan.gpus import GPUS, Gpu
from tandem.commands.plan.machines import Machines
from tandem.commands.plan.model_source import open_model
from tandem.commands.plan.rank_memory import RankMemory
from tandem.commands.plan.step_times import StepTimes
from tandem.core.config import ServeConfig
from tandem.core.step_costs import StepWork

_NODE_GPUS = 8


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class MeasuredStep(_Strict):
    requests: PositiveInt  # of the rank
    tokens: PositiveInt  # of each one's prompt, or of its context if it decodes
    decodes: bool
    expert_layer_us: PositiveFloat
    dense_layer_us: PositiveFloat
    head_us: PositiveFloat

    @property
    def work(self) -> StepWork:
        count, tokens = self.requests, self.tokens
        if self.decodes:
            return StepWork(count, count, count * tokens)
        return StepWork(count * tokens, count, pairs=count * tokens * tokens / 2, span=tokens)


class MeasuredRank(_Strict):
    shape: str
    settings: dict[str, str | int]  # of `tandem serve`
    steps: list[MeasuredStep]
    absorbs_prompts: bool = False  # they were measured without the expanded form of MLA


class Record(_Strict):
    gpu: str
    ranks: list[MeasuredRank]


@dataclass(frozen=True)
class NodeStep:
    """In seconds."""

    measured: float  # on the record's GPU, like the next
    planned: float
    scaled: float  # on the other GPU, like the rest
    uneven: float  # that the busiest rank takes longer
    collectives: float
    tokens: int  # of a node's ranks
    fits: bool  # whether the rank's KV pool holds the step's requests

    @property
    def seconds(self) -> float:
        return self.scaled + self.uneven + self.collectives


def simulate(rank: MeasuredRank, measured_on: Gpu, gpu: Gpu) -> list[NodeStep]:
    with model_folder(json.loads(shape_file(rank.shape).read_text())) as folder:
        config = ServeConfig.checked(model=folder, **rank.settings)
        with open_model(config) as source:
            spec = source.resolve()
            memory = RankMemory.of(spec, gpu)
    groups, routed = config.data_parallel_size, routed_layers(spec.architecture)
    dense = spec.architecture.config.num_hidden_layers - routed
    if rank.absorbs_prompts:
        measured_on = replace(measured_on, is_hopper=False)
    there, here = (
        StepTimes.of(spec, Machines(each, groups, _NODE_GPUS), memory.round_tokens)
        for each in (measured_on, gpu)
    )
    results = []
    for step in rank.steps:
        measured = 1e-6 * (
            routed * step.expert_layer_us + dense * step.dense_layer_us + step.head_us
        )
        planned, even = (_planned(replace(each, load=ExpertLoad()), step) for each in (there, here))
        share, tokens = measured / planned, int(step.work.tokens)
        results.append(
            NodeStep(
                measured,
                planned,
                scaled=share * even,
                uneven=share * (_planned(here, step) - even),
                collectives=here.collective_seconds(tokens),
                tokens=min(groups, _NODE_GPUS) * tokens,
                fits=step.requests * step.tokens <= memory.tokens_held(step.tokens),
            )
        )
    return results


def _planned(times: StepTimes, step: MeasuredStep) -> float:
    """Without the collectives."""
    costs = times.costs(step.tokens, step.tokens, times.spec.config.data_parallel_size)
    return costs.seconds(step.work) - times.collective_seconds(int(step.work.tokens))


def _row(rank: MeasuredRank, step: MeasuredStep, node: NodeStep) -> str:
    kind = "rows" if step.decodes else f"x {step.tokens:,} prompt tokens"
    times = node.scaled, node.uneven, node.collectives, node.seconds
    rates = node.tokens / node.seconds, node.tokens / (node.seconds - node.uneven)
    name = f"{rank.shape} {rank.settings.get('quantization', '')}".strip()
    cells = [
        f"{name}, DP {rank.settings['data_parallel_size']}",
        f"{step.requests} {kind}",
        f"{1e3 * node.measured:.1f}",
        f"{node.planned / node.measured - 1:+.0%}",
        *(f"{1e3 * seconds:.1f}" for seconds in times),
        *(f"{round(rate, -2):,.0f}" for rate in rates),
        "yes" if node.fits else "no",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", choices=GPUS, default="h800", help="of the simulated node")
    parser.add_argument("--record", type=Path, default=Path(__file__).with_name("h200_rank.json"))
    options = parser.parse_args()
    record = Record.model_validate_json(options.record.read_text())
    print(
        f"| model | a rank's step | measured on the {record.gpu}, ms | the plan's error | scaled "
        f"to the {options.gpu}, ms | uneven experts | dispatch and combine | step, ms | tokens/s | "
        "with even experts | fits |\n" + "| --- " * 11 + "|"
    )
    for rank in record.ranks:
        nodes = simulate(rank, GPUS[record.gpu], GPUS[options.gpu])
        for step, node in zip(rank.steps, nodes, strict=True):
            print(_row(rank, step, node))


if __name__ == "__main__":
    main()
