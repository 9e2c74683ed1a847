"""Windows, states and heads of two sizes on several ranks, and between different numbers."""

import pytest

from tandem import LLM
from tandem.core.config import ServeConfig
from tandem.engine.spec_resolution import resolve_spec
from tests.engine.distributed.rank_cases import GREEDY, PROMPTS, assert_alike
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.tiny_models import save_random_model
from tests.models.loader.test_sharding import THREADED, follower_pools, make_transport  # noqa: F401

SETTINGS = THREADED | {"num_blocks": 400}
FOUR_KEY_HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
TWO_SIZES = {"num_key_value_heads": 4, "num_global_key_value_heads": 2, "head_dim": 128}


@pytest.mark.parametrize(
    ("family", "overrides", "sizes"),
    [
        ("gpt_oss", {}, (1, 4, 2)),
        ("gemma4_text", TWO_SIZES, (2, 1)),
        ("gemma4_text", TWO_SIZES, (4, 4)),
        ("qwen3_next", FOUR_KEY_HEADS, (1, 2)),
        ("qwen3_5_text", FOUR_KEY_HEADS, (4, 4)),
    ],
)
def test_ranks_agree_with_transformers_and_go_on_from_each_others_blocks(
    tmp_path,
    follower_pools,  # noqa: F811
    family,
    overrides,
    sizes,
):
    """Each engine's cached prompt is overwritten with the blocks that the one before it made of
    another prompt. It must then go on as that one does."""
    reference = save_random_model(tmp_path, family, **overrides)
    sender_prompt, receiver_prompt = PROMPTS[-1][:65], [*PROMPTS[-1][63::-1], PROMPTS[-1][64]]
    sender = expected = None
    for size in sizes:
        llm = LLM(tmp_path, tensor_parallel_size=size, **SETTINGS)
        spec = resolve_spec(ServeConfig(model=str(tmp_path), tensor_parallel_size=size), "cpu")
        transport, endpoint = make_transport(llm._engine, follower_pools, spec.kv_layouts)
        prompt = receiver_prompt if sender else sender_prompt
        assert_agrees(reference, first := llm.generate(prompt, GREEDY), TOLERANCE["cpu"])
        if sender:
            own, theirs = (each.outputs[0].token_logprobs for each in (first[0], expected))
            assert own != pytest.approx(theirs, abs=0.01)
            assert llm._engine.fingerprint == sender[2] and transport.connect(sender[1])
            transport.pull(sender[1].id, sender[0].export(range(400)), range(400))
        [result] = llm.generate(prompt, GREEDY)
        assert result.num_cached_tokens == 64
        assert_alike([result], [expected := expected or result], TOLERANCE["cpu"])
        sender = transport, endpoint, llm._engine.fingerprint
