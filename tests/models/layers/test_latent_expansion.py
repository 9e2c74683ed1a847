"""Which of a step's prompt chunks take latent attention's expanded form."""

import pytest

from tandem.models.layers.latent_expansion import ExpansionCosts
from tandem.models.specs.latent_attention import MLASpec
from tandem.ops.batch import PromptChunk

FRESH, TAIL = PromptChunk(2048, 2048), PromptChunk(8, 60000)


def count_expanded(chunks, heads=128):
    latent = MLASpec(heads, 512, 1536, 128, 64, 128, rope=None, eps=1e-6)
    return ExpansionCosts(latent, busy_rows=132 * 128).count_expanded(chunks)


@pytest.mark.parametrize(
    ("heads", "tokens", "context", "is_expanded"),
    [
        (128, 4096, 4096, True),
        (128, 16, 16, False),
        (128, 128, 16512, False),
        (128, 256, 16640, True),
        (16, 256, 16640, False),  # too few rows to fill the device in either form
        (16, 512, 16896, True),
    ],
)
def test_only_a_chunk_that_is_long_enough_is_expanded(heads, tokens, context, is_expanded):
    assert count_expanded([PromptChunk(tokens, context)], heads) == is_expanded


def test_short_prompts_share_the_cost_of_starting():
    assert count_expanded([PromptChunk(128, 128)], heads=16) == 0
    assert count_expanded([PromptChunk(128, 128)] * 32, heads=16) == 32


def test_a_short_chunk_on_a_long_context_is_not_expanded_with_the_others():
    assert count_expanded([TAIL, FRESH, FRESH]) == 2
    assert count_expanded([FRESH, TAIL]) == 0
