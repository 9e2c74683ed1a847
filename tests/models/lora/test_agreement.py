"""Tandem against PEFT in float32."""

import random

import pytest
import torch

from tandem import LLM, SamplingParams
from tests.engine.distributed.rank_cases import IN_64S, THREADED
from tests.helpers.adapters import request_for, save_adapter
from tests.helpers.agreement import TOLERANCE, assert_agrees, measure_differences
from tests.helpers.quantized.models import save_quantized_model, tolerance
from tests.helpers.tiny_models import SMALL_GEMMA4, SMOLLM, VOCAB, save_random_model
from tests.helpers.tiny_vision_models import save_random_idefics3
from tests.models.loader.test_sharding import follower_pools  # noqa: F401

RNG = random.Random(0)
PROMPTS = [RNG.choices(range(20, VOCAB - 20), k=length) for length in (1, 17, 150)]
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
SMALL = {"num_blocks": 1024, "max_num_batched_tokens": 100, "max_num_seqs": 8, "enable_lora": True}
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"q_proj": 24, r"layers\.1\..*down_proj": 3, "proj": 1},
    "alpha_pattern": {"layers.0.self_attn.v_proj": 3, "up_proj": 40},
}
ALL_EXPERTS = {"num_experts_per_tok": 8}  # so that bfloat16 breaks no tie between them
# The family and its settings, and the adapter's.
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
    "patterns": ("llama", {}, PATTERNS),
    "some modules": ("qwen3", {}, {"target_modules": ["v_proj", "up_proj"]}),
    "one layer": ("qwen2", {}, {"target_modules": ["o_proj"], "layers_to_transform": [0]}),
    "fused in the files": ("phi3", {}, {"target_modules": "all-linear"}),
    "gemma4 with shared KV": ("gemma4_text", SMALL_GEMMA4, {}),
    "gemma4 without values": ("gemma4_text", {}, {}),
    "gpt_oss": ("gpt_oss", ALL_EXPERTS, {}),
    "latent attention": ("deepseek_v3", {"first_k_dense_replace": 2}, {}),
    "whole queries": ("deepseek_v3", {"first_k_dense_replace": 2, "q_lora_rank": None}, {}),
    "recurrent": ("qwen3_5_text", {}, {"target_modules": "all-linear"}),
    "recurrent with gates apart": ("qwen3_5_text", {"linear_num_value_heads": 6}, {}),
    "interleaved heads and a shared expert": ("qwen3_next", ALL_EXPERTS, {}),
}


def check(llm, base, adapted, folder, bound):
    """Half of the batch has the adapter."""
    requests = [request_for(folder)] * len(PROMPTS) + [None] * len(PROMPTS)
    results = llm.generate(PROMPTS * 2, GREEDY, lora_request=requests)
    assert_agrees(adapted, results[: len(PROMPTS)], bound)
    assert_agrees(base, results[len(PROMPTS) :], bound)
    assert max(measure_differences(base, results[: len(PROMPTS)])[0]) > 1.5 * bound


@pytest.mark.parametrize("name", MODELS)
def test_a_random_adapter_agrees(tmp_path, backend, name):
    family, overrides, config = MODELS[name]
    base = save_random_model(tmp_path, family, **overrides)
    adapted = save_adapter(tmp_path / "adapter", base, strength=0.3, **config)
    llm = LLM(tmp_path, max_lora_rank=24, **SMALL)
    check(llm, base, adapted, tmp_path / "adapter", TOLERANCE[backend.device])


@pytest.mark.parametrize("format", ["awq", "gptq-act-order", "fp8-block", "fp8-channel"])
def test_it_agrees_on_a_quantized_base(tmp_path, backend, format):
    base = save_quantized_model(tmp_path, "llama", format, backend.device)
    adapted = save_adapter(tmp_path / "adapter", base)
    llm = LLM(tmp_path, **SMALL)
    check(llm, base, adapted, tmp_path / "adapter", tolerance(format, llm._engine.pool.device))


@pytest.mark.usefixtures("follower_pools")
@pytest.mark.parametrize(
    ("name", "ranks"), [("llama", 4), ("patterns", 2), ("latent attention", 2), ("recurrent", 2)]
)
def test_it_agrees_on_several_ranks(tmp_path, name, ranks):
    family, overrides, config = MODELS[name]
    base = save_random_model(tmp_path, family, **overrides | IN_64S)
    adapted = save_adapter(tmp_path / "adapter", base, **config)
    llm = LLM(tmp_path, **THREADED | SMALL, tensor_parallel_size=ranks, max_lora_rank=24)
    check(llm, base, adapted, tmp_path / "adapter", TOLERANCE["cpu"])


def test_a_vision_models_untrained_tower_matrices_are_passed_over(tmp_path, backend):
    base = save_random_idefics3(tmp_path)
    adapted = save_adapter(
        folder := tmp_path / "adapter", base, target_modules=["q_proj", "v_proj"]
    )
    for name, weight in adapted.named_parameters():
        if "vision" in name and "lora_B" in name:
            weight.data.zero_()
    adapted.save_pretrained(folder)
    check(LLM(tmp_path, **SMALL), base, adapted, folder, TOLERANCE[backend.device])


def test_an_adapter_of_real_weights_is_served_as_the_model(tmp_path, smollm_folder):
    """As PEFT saves it, in float32 and naming its base. Tandem rounds it to bfloat16."""
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    adapted = save_adapter(tmp_path, base, strength=0.2, exact=False, target_modules="all-linear")
    llm = LLM(tmp_path, device="cpu", num_blocks=16)
    results = llm.chat([{"role": "user", "content": "Name three rivers."}], GREEDY)
    assert_agrees(adapted, results, 0.01)
    assert max(measure_differences(base, results)[0]) > 0.1
