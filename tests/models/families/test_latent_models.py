"""DeepSeek-V3 against transformers, and openPangu-Ultra-MoE against our own plain reference.

On a GPU every token takes every expert, since bfloat16 may decide a near tie the other way.
"""

import random

import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from tandem import LLM, SamplingParams, TandemError
from tandem.models.layers.latent_expansion import ExpansionCosts
from tandem.models.registry import read_architecture
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.mtp_heads import random_head
from tests.helpers.pangu_reference import CONFIG, Pangu
from tests.helpers.tiny_models import VOCAB, edit_json, save_random_model
from tests.models.families.test_agreement import ORIGINAL, rope
from tests.models.test_mtp import MTP_SETTINGS, assert_close, collect_drafts, reference_logits

DEEPSEEK_VARIANTS = {
    "as published": rope("yarn", factor=4.0, mscale=1.0, mscale_all_dim=1.0, **ORIGINAL),
    "whole queries, raw scores": {"q_lora_rank": None, "norm_topk_prob": False},
    "biases, rotated halves": {"attention_bias": True, "rope_interleave": False},
}


def save_deepseek(folder, backend, **overrides):
    all_experts = {"num_experts_per_tok": 8, "topk_group": 4} if backend.device == "cuda" else {}
    return save_random_model(folder, "deepseek_v3", **all_experts | overrides)


@pytest.fixture(scope="module")
def pangu(tmp_path_factory, backend):
    folder = tmp_path_factory.mktemp("pangu")
    top_k = CONFIG["num_routed_experts" if backend.device == "cuda" else "num_experts_per_tok"]
    return folder, Pangu(folder, num_experts_per_tok=top_k)


def answers(folder, **settings):
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=length) for length in (1, 16, 17, 200)]
    llm = LLM(folder, num_blocks=64, max_num_batched_tokens=100, max_num_seqs=8, **settings)
    return llm.generate(prompts, SamplingParams(temperature=0, max_tokens=24, ignore_eos=True))


@pytest.mark.parametrize("name", DEEPSEEK_VARIANTS)
def test_deepseek_agrees(name, tmp_path, backend):
    reference = save_deepseek(tmp_path, backend, **DEEPSEEK_VARIANTS[name])
    assert_agrees(reference, answers(tmp_path), TOLERANCE[backend.device])


@pytest.mark.gpu
def test_expanded_prompts_agree(tmp_path, backend, monkeypatch):
    """Half of each step's chunks are expanded, beside absorbed ones and decoding rows."""
    if not backend.open(1).kernels.can_expand_latents():
        pytest.skip("needs Hopper")
    steps = []

    def count_expanded(_, chunks):
        steps.append(chunks)
        return (len(chunks) + 1) // 2

    monkeypatch.setattr(ExpansionCosts, "count_expanded", count_expanded)
    sizes = {"qk_nope_head_dim": 128, "v_head_dim": 128}
    reference = save_deepseek(tmp_path, backend, **sizes)
    assert_agrees(reference, answers(tmp_path), TOLERANCE["cuda"])
    assert max(map(len, steps)) > 1 and any(c.tokens < c.context == 200 for s in steps for c in s)


@pytest.mark.parametrize("library", ["paddle", "torch"])
def test_pangu_agrees(pangu, backend, library):
    pytest.importorskip(library)
    assert_agrees(pangu[1], answers(pangu[0], tensor_library=library), TOLERANCE[backend.device])


def test_deepseeks_head_agrees(tmp_path, backend, monkeypatch):
    pytest.importorskip("transformers", "5.27")
    from transformers.modeling_layers import MtpModel

    save_deepseek(tmp_path, backend, first_k_dense_replace=0)
    weights = tmp_path / "model.safetensors"
    save_file(load_file(weights) | random_head(tmp_path), weights, {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    # It looks for the head in layer 61, as in the published model.
    monkeypatch.setattr(model, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2\."])
    head, seen = MtpModel.from_pretrained(model), collect_drafts(tmp_path)
    with torch.no_grad():
        expected = [reference_logits(model, head, *draft[:2]).numpy() for draft in seen]
    assert_close([draft[2] for draft in seen], expected, TOLERANCE[backend.device])


def test_pangus_head_agrees(pangu, backend):
    seen = collect_drafts(pangu[0])
    expected = [pangu[1].draft_logits(*draft[:2]).numpy() for draft in seen]
    assert_close([draft[2] for draft in seen], expected, TOLERANCE[backend.device])


@pytest.mark.parametrize("family", ["llama", "pangu_ultra_moe"])
@pytest.mark.parametrize(("dtype", "rounding"), [("int8", 0.06), ("fp8", 0.3)])
def test_a_quantized_cache_costs_little_accuracy(family, dtype, rounding, tmp_path, backend):
    """E4M3 rounds normally distributed values about five times as coarsely as int8."""
    if family == "llama":
        reference = save_random_model(tmp_path, family)
    else:
        reference = Pangu(tmp_path, num_dense_layers=2)
    results = answers(tmp_path, kv_cache_dtype=dtype)
    assert_agrees(reference, results, rounding + TOLERANCE[backend.device])
    assert results != answers(tmp_path)


def test_a_checkpoint_without_its_head_is_refused(tmp_path, backend):
    save_deepseek(tmp_path, backend)
    with pytest.raises(TandemError, match="has no MTP head"):
        LLM(tmp_path, **MTP_SETTINGS)


@pytest.mark.parametrize(
    ("change", "device", "message"),
    [
        ({"attention_v_dim": 40}, "cpu", "a head size that is no multiple of 16 is not"),
        ({"attention_kv_lora_dim": 256}, "cuda", r"a latent cache of 256 \+ 64, which is not"),
        ({"scoring_func": "softmax"}, "cpu", "config.json: scoring_func"),
        ({"model_type": "deepseek_v3", "n_group": 7}, "cpu", "cutting 256 experts into 7 groups"),
    ],
)
def test_a_config_that_cannot_run_is_refused(tmp_path, change, device, message):
    edit_json(tmp_path / "config.json", **CONFIG | change)
    with pytest.raises(TandemError, match=message):
        read_architecture(tmp_path).check(device)
