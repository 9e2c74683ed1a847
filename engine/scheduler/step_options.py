"""The parts of a step that only some requests ask for: masks, logprobs and adapters."""

import math
from dataclasses import replace

from tandem.engine.scheduler.adapter_slots import AdapterSlots
from tandem.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput
from tandem.engine.sequence import Sequence


def with_step_options(step: SchedulerOutput, sequences: list[Sequence]) -> SchedulerOutput:
    """`sequences` are those of the step's entries, in order."""
    guided, top_logprobs, prompt_logprobs = [], [], []
    for entry, sequence in enumerate(sequences):
        params, is_sampled = sequence.request.params, entry < step.sampled
        if is_sampled and sequence.request.grammar:
            guided.append(entry)
        if is_sampled and params.logprobs:
            top_logprobs.append((entry, params.logprobs))
        if entry >= step.decodes and sequence.needs_prompt_logprobs:
            tokens = step.entries[entry][1] - is_sampled  # the last token's logits are the output's
            prompt_logprobs.append((entry, tokens, params.prompt_logprobs or 0))
    return replace(
        step,
        guided=tuple(guided),
        top_logprobs=tuple(top_logprobs),
        prompt_logprobs=tuple(prompt_logprobs),
    )


def with_adapters(
    step: SchedulerOutput, sequences: list[Sequence], slots: AdapterSlots
) -> SchedulerOutput:
    has_adapters = any(sequence.request.adapter for sequence in sequences)
    return replace(step, has_adapters=has_adapters, adapter_loads=slots.take_loads())


def store_logprobs(output: ModelRunnerOutput, sequences: list[Sequence]) -> None:
    for entry, scores in output.prompt_logprobs.items():
        sequences[entry].prompt_scores += scores
    for entry, tops in output.top_logprobs.items():
        sequences[entry].tops += tops[: output.reports[entry][0]]


def has_non_finite_prompt_logprobs(sequence: Sequence) -> bool:
    """A prompt token's logits can overflow although the last one's do not."""
    return any(math.isnan(logprob) for logprob, _ in sequence.prompt_scores)
