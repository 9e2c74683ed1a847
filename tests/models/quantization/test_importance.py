"""Estimates of the inputs' sizes, and what they are worth to a trained model."""

from pydoc_data.topics import topics

import numpy as np

from tandem import LLM, SamplingParams
from tandem.models.quantization.importance import column_importance
from tests.helpers.tiny_models import SMOLLM


def test_importance_is_the_square_over_a_groups_median_within_bounds():
    sizes = np.array([2, 2, 0, 6, 2, 1, 1e9, 1, 1, 3, 0, 0, 0, 0, 7, 10, 5, 20], float)
    expected = [1, 1, 1, 9, 1, 1, 1000, 1, 1, 9, 1, 1, 1, 1, 1, 1, 1, 4]
    assert column_importance(sizes, 5).tolist() == expected


def logprobs(quantization):
    llm = LLM(SMOLLM, quantization=quantization, num_blocks=32, max_num_seqs=3)
    prompts = [" ".join(topics[name].split()[:80]) for name in ("class", "exceptions", "truth")]
    results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return np.array([logprob for result in results for logprob, _ in result.prompt_logprobs])


def test_smollm_stays_close_at_four_bits():
    """On so few tokens this is steadier than the perplexity. It is about 0.29, and 0.78 if all
    columns count alike."""
    assert np.mean((logprobs("wint4") - logprobs(None)) ** 2) < 0.45
