"""Each quantized format against the same checkpoint, unpacked and run in transformers."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from tandem import LLM, SamplingParams
from tests.engine.distributed.test_ranks_gpu import _on_one_gpu, fake_nccl  # noqa: F401
from tests.engine.simulation import make_engine, run_alone
from tests.helpers import tiny_vision_models
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.quantized.checkpoint import (
    edit_tensors,
    is_projection,
    quantize_checkpoint,
    vary_magnitudes,
)
from tests.helpers.quantized.models import (
    FORMATS,
    FP8_INPUT_TOLERANCE,
    SIZES,
    load_reference,
    save_quantized_model,
    tolerance,
)
from tests.helpers.tiny_models import VOCAB
from tests.models.families import test_vision_agreement as vision
from tests.models.test_mtp import assert_close, collect_drafts, reference_logits

PROMPTS = [random.Random(n).choices(range(VOCAB), k=n) for n in (1, 17, 90)]
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
SMALL = {"num_blocks": 32, "max_num_seqs": 4, "max_num_batched_tokens": 64}


@pytest.fixture(scope="module")
def device(backend):
    return backend.open(1)


def check(folder, family, format, device, ranks=1, **overrides):
    reference = save_quantized_model(folder, family, format, device.name, **overrides)
    results = LLM(folder, tensor_parallel_size=ranks, **SMALL).generate(PROMPTS, GREEDY)
    assert_agrees(reference, results, tolerance(format, device))


def head_tolerance(format, device):
    """A GPU's is wider: it holds for every logit, and later drafts build on earlier ones."""
    return tolerance(format, device) * (2 if device.name == "cuda" else 1)


@pytest.mark.parametrize("format", FORMATS)
def test_dense_layers_agree(tmp_path, device, format):
    check(tmp_path, "llama", format, device)


@pytest.mark.parametrize(
    ("family", "format", "overrides"),
    [
        ("qwen2", "awq", {"tie_word_embeddings": True}),  # with biases
        ("qwen2", "fp8-tensor-static", {}),
        (
            "qwen3",
            "fp8-block",
            {"hidden_size": 192, "intermediate_size": 200, "num_key_value_heads": 1},
        ),
        ("qwen3", "ct-fp8-block", {"hidden_size": 192, "intermediate_size": 328}),
        ("llama", "gptq-act-order", {"hidden_size": 192, "intermediate_size": 352}),
        ("llama", "ct-w8a8", {"hidden_size": 192, "intermediate_size": 200}),
        ("llama", "ct-nvfp4", {"hidden_size": 192, "intermediate_size": 208}),
    ],
)
def test_biases_and_short_last_groups_agree(tmp_path, device, family, format, overrides):
    check(tmp_path, family, format, device, **overrides)


@pytest.mark.parametrize(
    ("family", "format", "overrides"),
    [
        ("qwen3_moe", "fp8-block", {"moe_intermediate_size": 192}),
        ("qwen3_moe", "gptq-asym-g32-act-order", {}),
        ("qwen3_moe", "ct-mxfp4", {}),
        ("qwen3_moe", "ct-ignoring", {}),
        ("ernie4_5_moe", "ct-fp8-tensor-kv", {}),
        ("ernie4_5_moe", "ct-w4a16-act-order", {}),
        ("deepseek_v3", "fp8-block", {}),
        ("deepseek_v3", "awq-g64", {}),
        ("deepseek_v3", "modelopt-nvfp4", {}),
    ],
)
def test_experts_and_latent_attention_agree(tmp_path, device, family, format, overrides):
    check(tmp_path, family, format, device, **overrides)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("qwen2", "gptq-asym-g32-act-order"),
        ("qwen3_moe", "ct-mixed-fp8-nvfp4"),
        ("deepseek_v3", "fp8-block"),
    ],
)
def test_two_ranks_agree(tmp_path, device, request, family, format):
    if device.name == "cuda":
        request.getfixturevalue("_on_one_gpu")
    check(tmp_path, family, format, device, ranks=2)


@pytest.mark.parametrize(
    ("family", "format", "overrides"),
    [
        ("deepseek_v3", "fp8-block", {"first_k_dense_replace": 0}),
        ("ernie4_5_moe", "gptq-act-order", {"num_mtp_layers": 1}),
    ],
)
def test_a_heads_drafts_agree(tmp_path, device, family, format, overrides):
    pytest.importorskip("transformers", "5.27")
    from transformers.modeling_layers import MtpModel

    model = save_quantized_model(tmp_path, family, format, device.name, has_head=True, **overrides)
    if family == "deepseek_v3":  # it looks for the head in layer 61, as in the published model
        model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]
    head, seen = MtpModel.from_pretrained(model), collect_drafts(tmp_path)[::4]
    with torch.no_grad():
        expected = [reference_logits(model, head, *draft[:2]).numpy() for draft in seen]
    assert_close([draft[2] for draft in seen], expected, head_tolerance(format, device))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8-block", "gptq-act-order"])
def test_a_gpus_head_agrees_with_the_cpus(tmp_path, device, format):
    save_quantized_model(tmp_path, "llama", format, has_head=True)
    gpu, cpu = (
        {draft[:2]: draft[2] for draft in collect_drafts(tmp_path, device=name)}
        for name in ("cuda", "cpu")
    )
    both = gpu.keys() & cpu.keys()  # a near tie may send them different ways
    assert len(both) > 10
    bound = head_tolerance(format, device)
    assert_close([gpu[key] for key in both], [cpu[key] for key in both], bound)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8-block", "fp8-tensor-static", "ct-fp8-channel"])
def test_few_tokens_keep_their_precision_with_fp8_weights(tmp_path, format):
    reference = save_quantized_model(tmp_path, "llama", format)
    llm = LLM(tmp_path, **SMALL | {"max_num_batched_tokens": 8})
    assert_agrees(reference, llm.generate(PROMPTS, GREEDY), TOLERANCE["cuda"])


def test_the_bound_for_fp8_inputs_admits_their_rounding_and_no_wrong_scale(tmp_path):
    def round_inputs(_module, inputs):
        scales = 2 ** (inputs[0].abs().amax(-1, keepdim=True) / 448).log2().ceil()
        return (inputs[0] / scales).to(torch.float8_e4m3fn).float() * scales

    reference = save_quantized_model(tmp_path, "llama", "fp8-block")
    for name, module in reference.named_modules():
        if is_projection(name):
            module.register_forward_pre_hook(round_inputs)
    assert_agrees(reference, LLM(tmp_path, **SMALL).generate(PROMPTS, GREEDY), FP8_INPUT_TOLERANCE)

    name = "model.layers.0.mlp.down_proj.weight_scale_inv"
    edit_tensors(tmp_path, {name: load_file(tmp_path / "model.safetensors")[name].roll(1, 1)})
    results = LLM(tmp_path, **SMALL).generate(PROMPTS, GREEDY)
    with pytest.raises(AssertionError):
        assert_agrees(reference, results, FP8_INPUT_TOLERANCE)


def test_a_model_with_a_tower_agrees(tmp_path, device):
    tiny_vision_models.save_random_idefics3(tmp_path, text=SIZES | {"num_attention_heads": 4})
    vary_magnitudes(tmp_path)
    unpacked = quantize_checkpoint(tmp_path, FORMATS["ct-w4a16"])
    reference = load_reference(unpacked, AutoModelForImageTextToText)
    tile = tiny_vision_models.random_tile(np.random.default_rng(0))
    requests = [tiny_vision_models.build_request([5, tile, 6, 7], **vision.GREEDY)]
    answers = run_alone(make_engine(tmp_path, device=device.name, **vision.SMALL), requests)
    vision.assert_answers_agree(reference, requests, answers, tolerance("ct-w4a16", device))
