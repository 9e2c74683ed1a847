"""Tandem against transformers in float32."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tandem import LLM, SamplingParams
from tandem.models.registry import read_architecture
from tandem.ops.kernels import Kernels
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.tiny_models import SMALL_GEMMA4, SMOLLM, VOCAB, WINDOW, save_random_model


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **fields}}


ORIGINAL = {"original_max_position_embeddings": 128}
WINDOWED = {"use_sliding_window": True, "sliding_window": WINDOW}
# transformers takes the long factors only for a sequence beyond the original context, as all are.
PHI4_MINI = {
    "hidden_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 20,
} | rope(
    "longrope",
    short_factor=[1.0] * 48,
    long_factor=[1 + i / 4 for i in range(48)],
    # The published model's. These short lengths imply 1.44, which takes transformers' own bfloat16
    # 0.18 away from its float32.
    attention_factor=1.19,
)
MODELS = {
    "llama": ("llama", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 128}),
    "llama, tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "linear rope": ("llama", rope("linear", factor=3.0)),
    "llama3 rope": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    ),
    "qwen2": ("qwen2", {"num_attention_heads": 7, "num_key_value_heads": 1}),
    "qwen2 with yarn": ("qwen2", rope("yarn", factor=4.0, **ORIGINAL)),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen3 with tuned yarn": (
        "qwen3",
        rope(
            "yarn", factor=4.0, beta_fast=8, truncate=False, mscale=2, mscale_all_dim=1, **ORIGINAL
        ),
    ),
    "ernie4_5": ("ernie4_5", {"head_dim": 128}),
    "ernie4_5 with biases": ("ernie4_5", {"use_bias": True, "tie_word_embeddings": False}),
    "ernie4_5_moe with dense layers": ("ernie4_5_moe", {"moe_layer_start_index": 2}),
    "ernie4_5_moe": ("ernie4_5_moe", {"use_bias": True}),
    "ernie4_5_moe with experts in one middle layer and none shared": (
        "ernie4_5_moe",
        {
            "num_hidden_layers": 4,
            "moe_layer_start_index": 0,
            "moe_layer_end_index": 2,
            "moe_layer_interval": 2,
            "moe_num_shared_experts": 0,
        },
    ),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_moe with every expert chosen": ("qwen3_moe", {"num_experts_per_tok": 8}),
    "qwen3_moe with raw scores and a dense layer": ("qwen3_moe", {"mlp_only_layers": [1]}),
    "qwen2 with a window in its last layer": ("qwen2", WINDOWED | {"max_window_layers": 1}),
    "qwen3_moe with a window": ("qwen3_moe", WINDOWED),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral with a window": ("mistral", {"head_dim": 128}),
    "ministral": ("ministral", {}),
    "mixtral with a window": ("mixtral", {"sliding_window": WINDOW}),
    "phi3 with a window": ("phi3", {"sliding_window": WINDOW, "num_key_value_heads": 4}),
    "phi3 with long and partial rope, as Phi-4-mini": ("phi3", PHI4_MINI),
    "glm4_moe": (
        "glm4_moe",
        {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    ),
    "glm4_moe with groups": ("glm4_moe", {"head_dim": 128, "n_group": 4, "topk_group": 2}),
    "minimax_m2": ("minimax_m2", {"head_dim": 128, "partial_rotary_factor": 0.5}),
    "gemma2": ("gemma2", {}),
    "gemma3_text": (
        "gemma3_text",
        {
            "head_dim": 256,
            "query_pre_attn_scalar": 384,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    "gemma4_text": ("gemma4_text", {"head_dim": 256, "global_head_dim": 512}),
    "gemma4_text with experts and its own values": (
        "gemma4_text",
        {
            "attention_k_eq_v": False,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 3,
            "moe_intermediate_size": 72,
        },
    ),
    "gemma4_text with per-layer embeddings and shared KV": ("gemma4_text", SMALL_GEMMA4),
    "gpt_oss": ("gpt_oss", {"swiglu_alpha": 1.3}),
    "qwen3_next with a dense layer": ("qwen3_next", {"head_dim": 256, "mlp_only_layers": [1]}),
    "qwen3_5_text": ("qwen3_5_text", {"linear_num_value_heads": 6}),
    "qwen3_5_moe_text that ends in a recurrent layer": (
        "qwen3_5_moe_text",
        {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_random_model_agrees(name, tmp_path, backend):
    family, overrides = MODELS[name]
    reference = save_random_model(tmp_path, family, **overrides)
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=length) for length in (1, 15, 16, 17, 150, 300)]
    length = 512 if overrides is PHI4_MINI else None  # for the long factors
    llm = LLM(
        tmp_path, num_blocks=1024, max_num_batched_tokens=100, max_num_seqs=8, max_model_len=length
    )
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24, ignore_eos=True))
    # bfloat16 can break a near tie between two experts the other way, which changes that token.
    experts = read_architecture(tmp_path).experts
    has_ties = backend.device == "cuda" and experts and experts.top_k < experts.count
    assert_agrees(reference, results, TOLERANCE[backend.device], 0.9 if has_ties else 1)


def test_long_rope_takes_its_short_factors_by_default(tmp_path, backend):
    reference = save_random_model(tmp_path, "phi3", **PHI4_MINI | ORIGINAL)
    llm = LLM(tmp_path, num_blocks=16)
    params = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)
    assert_agrees(reference, llm.generate([[*range(100)]], params), TOLERANCE[backend.device])


def test_only_sampled_tokens_run_the_last_mlp_and_it_changes_no_bit(tiny_llama, monkeypatch):
    llm = LLM(tiny_llama, deterministic=True, num_blocks=16, enable_prefix_caching=False)
    gated_matmul, sizes = Kernels.gated_matmul, []
    monkeypatch.setattr(
        Kernels, "gated_matmul", lambda *a, **k: sizes.append(a[-1]) or gated_matmul(*a, **k)
    )
    prompts, params = [[*range(30)], [*range(9, 20)]], SamplingParams(seed=0, max_tokens=1)
    skipping = llm.generate(prompts, params)
    assert sizes[:2] == [41, 2]
    sizes.clear()
    whole = llm.generate(prompts, params.model_copy(update={"prompt_logprobs": 0}))
    assert sizes[:2] == [41, 41]
    assert [each.outputs for each in skipping] == [each.outputs for each in whole]


def test_preempted_requests_agree(tmp_path, backend):
    reference = save_random_model(tmp_path, "llama")
    llm = LLM(tmp_path, num_blocks=24, kv_cache_ratio=1)
    params = SamplingParams(temperature=0, max_tokens=150, ignore_eos=True)
    results = llm.generate([[i, i + 1, i + 2] for i in range(32)], params)
    assert [len(result.outputs[0].token_ids) for result in results] == [150] * 32
    assert llm._engine.report({}).counters.preemptions > 10
    assert_agrees(reference, results, TOLERANCE[backend.device])


def test_smollm_agrees():
    questions = [
        "What is the capital of France?",
        "Write a Python function that reverses a string.",
        "Sum up this text. " + "The river rose all night, and the town moved uphill. " * 25,
    ]
    chats = [[{"role": "user", "content": question}] for question in questions]
    params = SamplingParams(temperature=0, max_tokens=48)
    results, under_torch = (
        LLM(SMOLLM, device="cpu", tensor_library=library).chat(chats, params)
        for library in ("paddle", "torch")
    )
    assert under_torch == results

    reference = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    assert_agrees(reference, results, TOLERANCE["cpu"])
    for chat, result in zip(chats, results, strict=True):
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        [tokens] = reference.generate(**inputs, do_sample=False, max_new_tokens=48).tolist()
        [output] = result.outputs
        assert result.prompt_token_ids + output.token_ids == tokens
        assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)
