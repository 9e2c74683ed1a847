"""Gemma 4's assistant against transformers, on one rank and on several, and what is refused."""

import numpy as np
import pytest
import torch

from tandem import LLM, SamplingParams, TandemError
from tests.engine.distributed.rank_cases import GREEDY, PROMPTS
from tests.helpers.agreement import TOLERANCE
from tests.helpers.mtp_heads import save_random_assistant
from tests.helpers.quantized.checkpoint import edit_tensors
from tests.helpers.tiny_models import SMALL_GEMMA4, WINDOW, save_random_model
from tests.models.loader.test_sharding import MTP, THREADED, follower_pools, run  # noqa: F401
from tests.models.test_mtp import MTP_SETTINGS, assert_close, collect_drafts

ROOMY = {"num_blocks": 1024}
CLUSTERED_VOCAB = {"vocab_size": 336, "vocab_size_per_layer_input": 336}
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 24, "centroid_intermediate_top_k": 5}
ORDER = "masked_embedding.token_ordering"


def save_pair(folder, target=(), text=(), family="gemma4_text", **top):
    model = save_random_model(folder, family, **dict(target))
    return model, save_random_assistant(folder / "assistant", family, dict(target), text, **top)


@torch.no_grad()
def reference_logits(model, assistant, tokens, drafts):
    """After the tokens, the last `drafts` of which the assistant has drafted."""
    ids, known = torch.tensor([tokens]), len(tokens) - drafts
    out = model.model(ids[:, : known - 1], return_shared_kv_states=True)
    state, shared = out.last_hidden_state[:, -1:], dict(out.shared_kv_states.items())
    # Tandem keeps only the keys that the target's next token will see.
    shared["sliding_attention"] = tuple(x[:, :, 1 - WINDOW :] for x in shared["sliding_attention"])
    for token in ids[0, known - 1 :]:
        inputs = torch.cat([model.model.embed_tokens(token.view(1, 1)), state], -1)
        position = torch.tensor([[known - 1]])
        drafted = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=shared)
        state = drafted.last_hidden_state
    return drafted.logits[0, 0].numpy()


@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_unified_text"])
def test_its_logits_agree(tmp_path, backend, family):
    pair = save_pair(tmp_path, {"head_dim": 256, "global_head_dim": 512}, family=family)
    seen = collect_drafts(tmp_path, mtp_weights=tmp_path / "assistant", **ROOMY)[::2]
    expected = [reference_logits(*pair, *draft[:2]) for draft in seen]
    # A GPU's bound is wider: it holds for every logit, and later drafts build on earlier ones.
    bound = TOLERANCE[backend.device] * (1 + (backend.device == "cuda"))
    assert_close([draft[2] for draft in seen], expected, bound)


def test_it_drafts_from_its_best_clusters_for_a_model_that_shares_kv(tmp_path, backend):
    pair = save_pair(tmp_path, SMALL_GEMMA4 | CLUSTERED_VOCAB, **CLUSTERS)
    seen = collect_drafts(tmp_path, mtp_weights=tmp_path / "assistant", **ROOMY)[::2]
    logits = np.array([draft[2] for draft in seen])
    expected = np.array([reference_logits(*pair, *draft[:2]) for draft in seen])
    kept, expected_kept = logits > -np.inf, expected > expected.min(1, keepdims=True)
    assert set(kept.sum(1)) == {5 * 336 // 24}
    on_gpu = backend.device == "cuda"  # where bfloat16 may decide a near tie the other way
    assert (kept == expected_kept).all(1).mean() >= (0.8 if on_gpu else 1)
    both = kept & expected_kept
    assert_close(logits[both], expected[both], TOLERANCE[backend.device] * (1 + on_gpu))


def test_it_adds_no_layer_to_a_block_and_its_accepted_drafts_change_no_answer(tmp_path):
    save_pair(tmp_path, SMALL_GEMMA4)
    settings = {"deterministic": True, **ROOMY}
    plain = LLM(tmp_path, **settings)
    assisted = LLM(tmp_path, mtp_weights=tmp_path / "assistant", **MTP_SETTINGS | settings)
    few = {"logit_bias": {7: 30, 8: 30}, "max_tokens": 90, "ignore_eos": True}  # so that some pass
    params = [SamplingParams(seed=seed, **few) for seed in range(len(PROMPTS))]
    assert assisted.generate(PROMPTS, params) == plain.generate(PROMPTS, params)
    drafts = assisted.draft_counts()
    assert 0 < drafts.accepted_tokens < drafts.draft_tokens
    layouts = [llm._engine.pool.layout for llm in (plain, assisted)]
    assert [(each.layers, each.state_size) for each in layouts] == [(1, 0), (1, 128)]


@pytest.mark.usefixtures("follower_pools")
@pytest.mark.parametrize("target", [{}, SMALL_GEMMA4], ids=["large", "small"])
def test_two_ranks_draft_as_one_does(tmp_path, target):
    save_pair(tmp_path, target)
    settings = THREADED | ROOMY | MTP | {"mtp_weights": tmp_path / "assistant"}
    results, drafts = run(LLM(tmp_path, **settings | {"tensor_parallel_size": 2}))
    assert_close(drafts, run(LLM(tmp_path, **settings))[1], TOLERANCE["cpu"])
    plain = LLM(tmp_path, **THREADED | ROOMY).generate(PROMPTS, GREEDY)
    assert [r.outputs[0].token_ids for r in results] == [r.outputs[0].token_ids for r in plain]


@pytest.mark.parametrize(
    ("text", "top", "message"),
    [
        ({}, {"backbone_hidden_size": 96}, "backbone_hidden_size is 96 but the model's is 128"),
        ({"vocab_size": 400}, {}, "vocab_size is 400 but the model's is 331"),
        ({"num_key_value_heads": 4}, {}, "KV heads is 4 but the model's is 2"),
        ({"global_head_dim": 64}, {}, "head_dim is 64 but the model's is 128"),
        ({}, CLUSTERS, "num_centroids 24 must divide the vocab_size of 331"),
    ],
)
def test_an_assistant_for_another_model_is_refused(tmp_path, text, top, message):
    save_pair(tmp_path, text=text, **top)
    with pytest.raises(TandemError, match=f"--mtp-weights .*assistant: .*{message}"):
        LLM(tmp_path, mtp_weights=tmp_path / "assistant", **MTP_SETTINGS)


def test_a_gemma_4_with_no_head_is_told_of_its_assistant(tmp_path):
    save_random_model(tmp_path, "gemma4_text")
    with pytest.raises(TandemError, match=r"has no MTP head.*published assistant"):
        LLM(tmp_path, **MTP_SETTINGS)


def test_another_family_and_a_damaged_token_order_are_refused(tmp_path, tiny_llama):
    save_pair(tmp_path, CLUSTERED_VOCAB, **CLUSTERS)
    settings = MTP_SETTINGS | {"mtp_weights": tmp_path / "assistant"}
    with pytest.raises(TandemError, match="drafts only for a Gemma 4"):
        LLM(tiny_llama, **settings)
    edit_tensors(tmp_path / "assistant", {ORDER: torch.zeros(336, dtype=torch.long)})
    with pytest.raises(TandemError, match="lists each of the 336 token ids once"):
        LLM(tmp_path, **settings)
