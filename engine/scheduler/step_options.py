"""The parts of a step that only some requests ask for: masks, top logprobs, prompt logprobs."""

from dataclasses import replace

from tandem.engine.scheduler.output import ModelRunnerOutput, SchedulerOutput
from tandem.engine.sequence import Sequence


def with_wishes(plan: SchedulerOutput, sequences: list[Sequence]) -> SchedulerOutput:
    guided, ranked, scored = [], [], []
    for entry, sequence in enumerate(sequences):
        params, is_sampled = sequence.request.params, entry < plan.sampled
        if is_sampled and sequence.request.grammar:
            guided.append(entry)
        if is_sampled and params.logprobs:
            ranked.append((entry, params.logprobs))
        if entry >= plan.decodes and sequence.scores_prompt:
            # The logits of the prompt's last token are for the output.
            scored.append((entry, plan.entries[entry][1] - is_sampled, params.prompt_logprobs or 0))
    return replace(plan, guided=tuple(guided), ranked=tuple(ranked), scored=tuple(scored))


def take_logprobs(output: ModelRunnerOutput, sequences: list[Sequence]) -> None:
    for entry, scores in output.scored.items():
        sequences[entry].prompt_scores += scores
    for entry, scores in output.ranked.items():
        accepted = output.reports[entry][0]
        sequences[entry].tops += [top for _, top in scores[:accepted]]
