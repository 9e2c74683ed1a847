"""Cuts the running prompts into one step's chunks."""

from collections.abc import Iterator

from tandem.core.step_budget import StepBudget
from tandem.core.step_costs import StepWork
from tandem.engine.scheduler.encoder_cache import EncoderCache
from tandem.engine.sequence import Sequence


def size_by_time(budget: StepBudget, decoding: StepWork, prompts: list[Sequence]) -> int:
    """The tokens of the whole step, those of its decoding rows included."""
    left = [(_next_token(sequence), sequence.unscheduled) for sequence in prompts]
    return int(budget.fill(decoding, left).tokens)


def cut_chunks(
    prompts: list[Sequence], room: int, encoder_cache: EncoderCache, first_entry: int
) -> Iterator[tuple[Sequence, range]]:
    """Only the last may stop short: after `room` tokens, or before a picture that does not fit."""
    for entry, sequence in enumerate(prompts, first_entry):
        start, left = _next_token(sequence), sequence.unscheduled
        wanted = range(start, start + min(left, room))
        if count := encoder_cache.add_chunk(sequence.request, wanted, entry):
            room -= count
            yield sequence, range(start, start + count)  # may exceed `room`; see add_chunk
        if count < left:
            return


def _next_token(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.unscheduled
