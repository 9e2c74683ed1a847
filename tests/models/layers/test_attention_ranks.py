"""Attention's weights and sums that cross heads, on more ranks than KV heads."""

import pytest

from tandem import LLM
from tests.engine.distributed.rank_cases import GREEDY, PROMPTS
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.tiny_models import save_random_model
from tests.models.loader.test_sharding import THREADED, follower_pools  # noqa: F401


@pytest.mark.usefixtures("follower_pools")
@pytest.mark.parametrize("family", ["minimax_m2", "gpt_oss"], ids=["norm of all heads", "sinks"])
def test_ranks_that_repeat_kv_heads_agree_with_transformers(tmp_path, family):
    reference = save_random_model(tmp_path, family)
    llm = LLM(tmp_path, tensor_parallel_size=4, **THREADED)
    assert_agrees(reference, llm.generate(PROMPTS, GREEDY), TOLERANCE["cpu"])
