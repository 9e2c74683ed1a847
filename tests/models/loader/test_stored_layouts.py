"""Checkpoints whose names and layouts are a family's own, plain and quantized."""

import re
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tandem import LLM, TandemError
from tandem.models.loader.checkpoint import Checkpoint
from tandem.models.loader.dummy_weights import DummyWeights
from tandem.models.loader.weight_source import QuantizedWeight
from tandem.models.quantization.config import is_layer_matrix
from tandem.models.quantization.registry import read_quantization
from tandem.models.registry import read_architecture
from tandem.models.specs.feed_forward import mlp_shapes
from tandem.models.specs.shapes import prefix_shapes
from tandem.models.specs.stored_layout import StoredLayout
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.quantized.checkpoint import edit_tensors
from tests.helpers.quantized.fp8 import round_to_fp8
from tests.helpers.quantized.modelopt import pack_nvfp4
from tests.helpers.quantized.models import FORMATS, FP8_INPUT_TOLERANCE
from tests.helpers.quantized.published import quantize_as_published, quantize_model
from tests.helpers.quantized.stacks import stacks_in
from tests.helpers.tiny_models import edit_json, save_random_model
from tests.helpers.tiny_vision_models import save_random_vision_model, tiny_vision_settings
from tests.models.loader.test_quantized_checkpoints import GREEDY, PROMPTS, SMALL
from tests.models.loader.test_sharding import THREADED, follower_pools  # noqa: F401

SIZES = {
    "intermediate_size": 256,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
ROOMY = {"num_blocks": 512}  # a recurrent state takes many
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 4}
LAYERS = "model.language_model.layers"
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["gate"]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_scheme": {"num_bits": 8}}
MIXED = NVFP4 | {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        name: {"quant_algo": algorithm}
        for algorithm, names in {
            "FP8": [
                *(f"{LAYERS}.0.linear_attn.{x}" for x in ("in_proj_qkv", "in_proj_z", "out_proj")),
                *(f"{LAYERS}.2.self_attn.{x}_proj" for x in "qkvo"),
            ],
            "W4A16_NVFP4": ["lm_head", f"{LAYERS}.1.mlp.experts"],
        }.items()
        for name in names
    },
}


def published(config):
    return partial(quantize_as_published, config=config)


def written(format):
    return partial(quantize_model, writer=FORMATS[format])


# Each has a family, its settings, how it is quantized, and the ranks that it is also split among.
CASES = {
    "mixtral with a layer left out": (
        "mixtral",
        {},
        published(NVFP4 | {"ignore": ["model.layers.0.block_sparse_moe*"]}),
        2,
    ),
    "minimax_m2 in fp8": ("minimax_m2", {}, published(FP8), 2),
    "phi3 in fp8 with a block that has keys and values": ("phi3", {}, published(FP8), 1),
    "phi3 with reordered inputs": ("phi3", {}, written("gptq-asym-g32-act-order"), 2),
    "gemma4 with only its experts quantized": (
        "gemma4_text",
        GEMMA_EXPERTS,
        published(NVFP4 | {"ignore": [f"{LAYERS}.*.mlp*", f"{LAYERS}.*.self_attn*"]}),
        2,
    ),
    "gpt_oss with ranks that cut groups": (
        "gpt_oss",
        {"intermediate_size": 160},
        published(MXFP4),
        4,
    ),
    "qwen3_next, packed and fused head by head": (
        "qwen3_next",
        {"linear_num_value_heads": 8},
        written("awq-g32-skipping"),
        2,
    ),
    "qwen3_5_moe in mixed fp8 and fp4": ("qwen3_5_moe_text", {}, published(MIXED), 2),
}


def open_checkpoint(folder):
    model = read_architecture(folder)
    shapes = model.weight_shapes()
    return Checkpoint(folder, shapes, quantization=model.quantization, layout=model.stored)


@pytest.mark.usefixtures("follower_pools")
@pytest.mark.parametrize("name", CASES)
def test_a_quantized_family_agrees_whole_and_split(tmp_path, backend, name):
    family, overrides, quantize, ranks = CASES[name]
    on_gpu = backend.device == "cuda"  # where a near tie between experts may go the other way
    settings = SIZES | overrides | ({"num_experts_per_tok": 8} if on_gpu else {})
    quantize(tmp_path, reference := save_random_model(tmp_path, family, **settings))
    bound = FP8_INPUT_TOLERANCE if on_gpu and "fp8" in name else TOLERANCE[backend.device]
    assert_agrees(reference, LLM(tmp_path, **SMALL | ROOMY).generate(PROMPTS, GREEDY), bound)
    if ranks > 1:
        split = LLM(tmp_path, tensor_parallel_size=ranks, **THREADED | ROOMY)
        assert_agrees(reference, split.generate(PROMPTS, GREEDY), TOLERANCE["cpu"])

    # Random weights and the estimates of memory have only the config to go by.
    model, stored = read_architecture(tmp_path), open_checkpoint(tmp_path)
    dummy = DummyWeights(shapes := model.weight_shapes(), model.quantization)
    for matrix in filter(is_layer_matrix, shapes):
        found, expected = (getattr(x.weight(matrix), "method", None) for x in (dummy, stored))
        assert found == expected, matrix


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_the_decoder_is_found_under_either_prefix(tmp_path, prefix):
    save_random_model(tmp_path, "mixtral")
    plain, tensors = open_checkpoint(tmp_path).digest(), load_file(tmp_path / "model.safetensors")
    renamed = {re.sub(r"^model\.", prefix, name): x for name, x in tensors.items()}
    edit_tensors(tmp_path, dict.fromkeys(tensors) | renamed)
    assert open_checkpoint(tmp_path).digest() == plain


def test_qwen3_vls_experts_are_read_as_published_and_as_transformers_saves_them(tmp_path):
    save_random_vision_model(tmp_path, tiny_vision_settings("qwen3_vl_moe"))
    saved, stacks = open_checkpoint(tmp_path).digest(), stacks_in(tmp_path)
    assert stacks
    edit_tensors(tmp_path, {name: stack.mT for name, stack in stacks.items()})
    assert open_checkpoint(tmp_path).digest() == saved


def test_gemma3_is_read_as_published_and_as_transformers_saves_it(tmp_path):
    save_random_vision_model(tmp_path, tiny_vision_settings("gemma3"))
    saved, tensors = open_checkpoint(tmp_path).digest(), load_file(tmp_path / "model.safetensors")
    for outer, text, tower in (("", "model.", "vision_model."), ("model.", "", "")):
        renamed = {}
        for name, tensor in tensors.items():
            name = re.sub(
                r"^(language_model\.)(model\.)?", rf"\1{text}", name.removeprefix("model.")
            )
            renamed[outer + re.sub(r"^(vision_tower\.)(vision_model\.)?", rf"\1{tower}", name)] = (
                tensor
            )
        save_file(renamed, tmp_path / "model.safetensors")
        assert open_checkpoint(tmp_path).digest() == saved


def test_modelopts_gpt_oss_has_one_scale_for_a_whole_stack(tmp_path):
    reference, changes = save_random_model(tmp_path, "gpt_oss"), {}
    for name, stack in stacks_in(tmp_path).items():
        values, tensors = pack_nvfp4(stack.mT.flatten(0, 1))
        values, codes, scales = (
            x.unflatten(0, (len(stack), -1)).mT
            for x in (values, tensors["weight"], tensors["weight_scale"])
        )
        reference.get_parameter(name).data = values
        changes |= {name: codes, f"{name}_weight_scale": scales}
        changes[f"{name}_weight_scale_2"] = tensors["weight_scale_2"]
    edit_tensors(tmp_path, changes)
    edit_json(tmp_path / "config.json", quantization_config=NVFP4)
    results = LLM(tmp_path, device="cpu", **SMALL).generate(PROMPTS, GREEDY)
    assert_agrees(reference, results, TOLERANCE["cpu"])


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("size", [128, 256])
def test_the_shapes_tell_how_stacks_lie_though_one_is_square(
    tmp_path, size, is_transposed, is_quantized
):
    hidden, experts, stored, expected = 256, "model.layers.0.mlp.experts", {}, {}
    for name, shape in {"gate_up": (2 * size, hidden), "down": (hidden, size)}.items():
        values = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
        tensors = {"": values}
        if is_quantized:
            each = zip(*(round_to_fp8(matrix, (128, 128)) for matrix in values), strict=True)
            codes, scales, values = map(torch.stack, each)
            tensors = {"": codes, "_scale_inv": scales}
        for suffix, tensor in tensors.items():
            stored[f"{experts}.{name}_proj{suffix}"] = tensor.mT if is_transposed else tensor
        members = name.split("_")
        expected |= dict(zip(members, values[2].chunk(len(members)), strict=True))
    save_file({n: x.contiguous() for n, x in stored.items()}, tmp_path / "model.safetensors")

    shapes = prefix_shapes(f"{experts}.2", mlp_shapes(hidden, size, bias=False))
    config = read_quantization(FP8) if is_quantized else None
    layout = StoredLayout(transposed_experts=True)
    checkpoint = Checkpoint(tmp_path, shapes, quantization=config, layout=layout)
    assert not checkpoint.unused
    for name, values in expected.items():
        weight = checkpoint.weight(f"{experts}.2.{name}_proj.weight")
        assert isinstance(weight, QuantizedWeight) == is_quantized
        found = weight.decode().dequantize() if is_quantized else weight.values()
        np.testing.assert_array_equal(found, values)


def test_an_expert_is_read_without_the_rest_of_its_stack(tmp_path):
    size, experts = 1536, "model.layers.0.mlp.experts"
    stacks = {"gate_up": (2, size, 2 * size), "down": (2, size, size)}
    stored = {f"{experts}.{n}_proj": torch.ones(s, dtype=torch.bfloat16) for n, s in stacks.items()}
    save_file(stored, tmp_path / "model.safetensors")
    shapes = prefix_shapes(f"{experts}.1", mlp_shapes(size, size, bias=False))
    layout = StoredLayout(transposed_experts=True, interleaved_experts=True)
    weight = Checkpoint(tmp_path, shapes, layout=layout).weight(f"{experts}.1.up_proj.weight")
    tracemalloc.start()
    values, (_, peak) = weight.values(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * values.nbytes


def test_renames_act_once_on_whole_parts_and_only_where_they_are_meant():
    renames = {"a": "b", "b": "c", "b.long": "d", "model.tower.x": "model.tower.inner.x"}
    rename = StoredLayout(renames).model_name
    assert rename("model.layers.3.a.b.ab.weight") == "model.layers.3.b.c.ab.weight"
    assert rename("model.layers.3.b.long.weight") == "model.layers.3.d.weight"
    assert rename("model.tower.x.layers.3.a") == "model.tower.inner.x.layers.3.a"
    assert rename("model.tower.xy.a") == "model.tower.xy.a"


@pytest.mark.parametrize("prefix", ["model.layers", LAYERS, "language_model.model.layers"])
@pytest.mark.parametrize("module", ["moe.experts.2.w1", "mlp.experts.2.gate_proj"])
def test_a_config_may_list_a_module_by_any_of_its_names(prefix, module):
    layout = StoredLayout({"moe": "mlp", "w1": "gate_proj"})
    listed = {f"{prefix}.1.{module}": {"quant_algo": "FP8"}}
    config = read_quantization(MIXED | {"quantized_layers": listed}, layout)
    for layer in (0, 1):
        stored = config.stored_method(f"model.layers.{layer}.moe.experts.2.w1")
        assert bool(stored) == (layer == 1)
        assert config.layer_method(f"model.layers.{layer}.mlp.experts.2.gate_proj.weight") == stored


FUSED, EXPERTS = "model.layers.1.self_attn.qkv_proj.weight", "model.layers.1.mlp.experts"


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("phi3", {FUSED: None}, f"q_proj.weight .*, which this family stores in {FUSED}"),
        ("phi3", {FUSED: torch.ones(760, 384)}, rf"{FUSED} has shape \[760, 384\].*\[768, 384\]"),
        (
            "mixtral",
            {"model.layers.0.block_sparse_moe.experts.8.w1.weight": torch.ones(72, 128)},
            "block_sparse_moe.experts.8.w1.weight, but config.json implies no such tensor",
        ),
        (
            "gpt_oss",
            {f"{EXPERTS}.gate_up_proj_bias": torch.ones(8, 96)},
            r"gate_up_proj_bias has shape \[8, 96\].*\[192\] for each expert",
        ),
        (
            "gpt_oss",
            {f"{EXPERTS}.down_proj": torch.ones(9, 96, 128)},
            r"down_proj has 9 experts, but config.json implies 8",
        ),
    ],
)
def test_a_tensor_that_does_not_fit_is_named_as_it_is_stored(tmp_path, family, changes, message):
    save_random_model(tmp_path, family)
    edit_tensors(tmp_path, changes)
    with pytest.raises(TandemError, match=message):
        open_checkpoint(tmp_path)


def test_mxfp4_needs_its_scales_and_runs_with_random_weights(tmp_path):
    quantize_as_published(tmp_path, save_random_model(tmp_path, "gpt_oss"), MXFP4)
    edit_tensors(tmp_path, {f"{EXPERTS}.down_proj_scales": None})
    with pytest.raises(TandemError, match=rf"lacks {EXPERTS}.down_proj_scales of shape \[128, 3\]"):
        open_checkpoint(tmp_path)
    llm = LLM(tmp_path, load_format="dummy", quantization="mxfp4", **SMALL)
    assert np.isfinite(llm.generate(PROMPTS[1], GREEDY)[0].outputs[0].token_logprobs).all()
