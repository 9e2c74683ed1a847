"""Checkpoints whose matrices are stacked, mixed, damaged or absent."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tandem import LLM, SamplingParams, TandemError
from tandem.core.config import EngineConfig
from tandem.engine.memory import weight_bytes
from tandem.engine.spec_resolution import resolve_spec
from tandem.models.layers.weight_packing import has_scale_blocks
from tandem.models.loader.checkpoint import UnreadableWeights
from tandem.models.loader.config_compare import require_same_architecture
from tandem.models.loader.weight_source import QuantizedWeight
from tandem.models.registry import read_architecture
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.quantized.checkpoint import (
    UNPACKED,
    Quantized,
    edit_tensors,
    quantize_checkpoint,
)
from tests.helpers.quantized.fp8 import round_to_fp8
from tests.helpers.quantized.integers import Gptq, round_to_integers
from tests.helpers.quantized.models import FORMATS, load_reference, save_quantized_model
from tests.helpers.tiny_models import edit_json, save_random_model

DOWN = "model.layers.1.mlp.down_proj"
SMALL = {"num_blocks": 8, "max_num_seqs": 1, "max_num_batched_tokens": 8}


def open_weights(folder, **settings):
    return resolve_spec(EngineConfig(model=str(folder), **settings), "cpu").weights


def answer(folder, **settings):
    greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    return LLM(folder, **SMALL | settings).generate([list(range(5, 25))], greedy)


def assert_holds_its_unpacked_copy(folder):
    weights, expected = open_weights(folder), load_file(folder / UNPACKED / "model.safetensors")
    quantized = [name for name in expected if isinstance(weights.weight(name), QuantizedWeight)]
    assert quantized
    for name in quantized:
        got = weights.weight(name).decode().dequantize()
        np.testing.assert_allclose(got, expected[name], rtol=1e-6, err_msg=name)
    return quantized


@pytest.fixture(scope="module")
def fp8_original(tmp_path_factory):
    save_quantized_model(folder := tmp_path_factory.mktemp("fp8"), "llama", "fp8-tensor-static")
    return folder


@pytest.fixture
def fp8(fp8_original, tmp_path):
    return shutil.copytree(fp8_original, tmp_path / "model")


@pytest.mark.parametrize("format", ["fp8-block", "fp8-channel", "fp8-tensor-dynamic"])
def test_stacked_experts_are_read_one_by_one(tmp_path, format):
    save_quantized_model(tmp_path, "qwen3_moe", format, num_hidden_layers=1)
    tensors, experts = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.experts"
    changes = {name: None for name in tensors if name.startswith(experts)}
    for kind in {name.rpartition(".")[2] for name in changes}:
        for stack, members in (("gate_up", ("gate", "up")), ("down", ("down",))):
            parts = [[tensors[f"{experts}.{e}.{m}_proj.{kind}"] for m in members] for e in range(8)]
            stacked = torch.stack([torch.cat([*map(torch.atleast_2d, each)]) for each in parts])
            changes[f"{experts}.{stack}_proj{kind.removeprefix('weight')}"] = stacked
    edit_tensors(tmp_path, changes)
    assert sum(experts in name for name in assert_holds_its_unpacked_copy(tmp_path)) == 24

    scale = next(name for name, x in changes.items() if x is not None and "scale" in name)
    edit_tensors(tmp_path, {scale: changes[scale][:7]})
    with pytest.raises(TandemError, match=f"{scale} .* lacks expert 7"):
        open_weights(tmp_path)


def test_scales_that_are_exponents_alone_are_read(tmp_path):
    class PowersOfTwo:
        def quantize(self, matrices):
            result = Quantized({"quant_method": "fp8", "weight_block_size": [128, 128]})
            result.config["scale_fmt"] = "ue8m0"
            codes, _, _ = round_to_fp8(matrices[DOWN], (128, 128))
            scales = torch.tensor([[2**-11, 2**-9]])
            unpacked = codes.float() * scales.repeat_interleave(128, 1)[:, :200]
            exponents = scales.to(torch.float8_e8m0fnu)
            result.add(DOWN, unpacked, weight=codes, weight_scale_inv=exponents)
            return result

    save_random_model(tmp_path, "llama")
    quantize_checkpoint(tmp_path, PowersOfTwo())
    assert assert_holds_its_unpacked_copy(tmp_path) == [f"{DOWN}.weight"]


class MixedGptq:
    """Keys in 8 bits, a quantized LM head, and in layer 1 fused matrices that do not go together.
    What is dequantized to bfloat16 has powers of two as its scales, so that nothing is rounded."""

    def quantize(self, matrices):
        dynamic = {".*k_proj": {"bits": 8, "group_size": 32}, r"-:.*\.1\.self_attn\.[kv]": {}}
        result = Quantized({"quant_method": "gptq", "bits": 4, "group_size": 64})
        result.config |= {"lm_head": True, "dynamic": dynamic}
        for module, weight in matrices.items():
            if re.match(r".*\.1\.self_attn\.[kv]", module):
                continue
            bits, size = (8, 32) if "k_proj" in module else (4, 64)
            places = torch.arange(weight.shape[1])
            places = places.flip(0) if module.endswith("1.mlp.up_proj") else places
            rounded = round_to_integers(weight, bits, places // size, is_symmetric=False)
            rounded.scales.copy_(2 ** rounded.scales.float().log2().round())
            result.add(module, rounded.unpack(), **Gptq(bits).pack(rounded))
        return result


def test_fused_matrices_may_differ_in_format_and_order(tmp_path, backend, caplog):
    save_random_model(tmp_path, "llama", intermediate_size=256, vocab_size=336)
    reference = load_reference(quantize_checkpoint(tmp_path, MixedGptq()))
    assert_agrees(reference, answer(tmp_path), TOLERANCE[backend.device])
    assert "bfloat16" in caplog.text and "model.layers.1.self_attn.q_proj" in caplog.text
    assert "2 fused matrices" in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("weight", float("nan"), "1 of 131,072 .* NaN"), ("weight_scale", float("inf"), "infinite")],
)
def test_what_is_not_finite_is_refused_as_it_loads(fp8, name, value, message):
    tensor = load_file(fp8 / "model.safetensors")[f"{DOWN}.{name}"]
    tensor.view(-1)[-1] = -value
    edit_tensors(fp8, {f"{DOWN}.{name}": tensor})
    with pytest.raises(UnreadableWeights, match=f"{DOWN}.{name} has .*{message}"):
        open_weights(fp8).weight(f"{DOWN}.weight").decode()


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("weight", torch.ones(256, 512), "is F32, but .* F8_E4M3"),
        ("weight", torch.ones(256, 512).to(torch.float8_e5m2), "is F8_E5M2, .*; serve the model"),
        ("weight", torch.ones(256, 512).to(torch.float8_e4m3fnuz), "is F8_E4M3FNUZ, .*; serve"),
        ("weight_scale", torch.ones(1, dtype=torch.int32), "is I32"),
        ("input_scale", torch.ones(512), r"has shape \[512\]"),
        ("bias", torch.ones(256), "implies no such tensor"),
        ("pre_quant_scale", torch.ones(512), "implies no such tensor"),
    ],
)
def test_a_tensor_that_would_be_misread_is_refused(fp8, name, tensor, message):
    edit_tensors(fp8, {f"{DOWN}.{name}": tensor})
    with pytest.raises(TandemError, match=f"{DOWN}.{name}.* {message}"):
        open_weights(fp8)


def test_a_config_that_the_tensors_contradict_is_refused(fp8):
    shutil.copy(fp8 / "config.json", fp8 / UNPACKED)
    with pytest.raises(TandemError, match=r"no matrix .* is quantized"):
        open_weights(fp8 / UNPACKED)
    open_weights(fp8 / UNPACKED, hf_overrides={"quantization_config": None})
    ignoring = {"quant_method": "fp8", "ignored_layers": [DOWN]}
    with pytest.raises(TandemError, match=f"leaves {DOWN} unquantized"):
        open_weights(fp8, hf_overrides={"quantization_config": ignoring})


def test_a_group_that_does_not_exist_is_refused(tmp_path):
    save_quantized_model(tmp_path, "llama", "gptq-act-order")
    edit_tensors(tmp_path, {f"{DOWN}.g_idx": torch.arange(512, dtype=torch.int32) // 100})
    with pytest.raises(UnreadableWeights, match="g_idx names groups from 0 to 5, but there are 4"):
        answer(tmp_path)


def test_groups_that_are_all_zero_mean_that_nothing_was_reordered(tmp_path):
    save_quantized_model(tmp_path, "llama", "gptq")
    edit_tensors(tmp_path, {f"{DOWN}.g_idx": torch.zeros(512, dtype=torch.int32)})
    assert_holds_its_unpacked_copy(tmp_path)


def test_new_weights_may_differ_in_their_makers_notes_but_not_in_format(fp8):
    def compare(settings):
        new = read_architecture(fp8, {"quantization_config": settings})
        require_same_architecture(new, read_architecture(fp8), fp8)

    compare({"quant_method": "fp8", "version": "2", "ignored_layers": ["mlp.gate", "lm_head"]})
    with pytest.raises(TandemError, match=f"gives {DOWN}.weight another format"):
        compare({"quant_method": "fp8", "ignored_layers": [DOWN]})
    with pytest.raises(TandemError, match="quant_method is None and not 'fp8'"):
        compare(None)


def test_scales_are_said_to_lie_in_blocks_only_where_they_do(tmp_path):
    save_quantized_model(tmp_path, "phi3", "fp8-block", hidden_size=256, intermediate_size=320)
    weights = open_weights(tmp_path)
    gate, up, down = (
        weights.weight(f"model.layers.0.mlp.{name}_proj.weight") for name in ("gate", "up", "down")
    )
    first, middle = gate.part(0, range(128)), gate.part(0, range(160, 320))
    aligned = [[gate], [down.part(1, range(128, 256))], [first, up.part(0, range(64, 320))]]
    shifted = [[up], [middle], [gate, first]]  # `up` is stored after the gate's 320 rows
    for parts in aligned + shifted:
        scales = np.concatenate([part.decode().scales for part in parts])
        are_in_blocks = (scales == scales[np.arange(len(scales)) // 128 * 128]).all()
        assert has_scale_blocks(parts) == are_in_blocks == (parts in aligned)


def test_the_digest_covers_the_scales(fp8):
    before = open_weights(fp8).digest()
    edit_tensors(fp8, {f"{DOWN}.weight_scale": torch.tensor(0.5)})
    assert open_weights(fp8).digest() != before


@pytest.mark.parametrize(
    ("format", "bits"), [("fp8-block", 8), ("gptq-act-order", 4), ("modelopt-nvfp4", 4)]
)
def test_random_weights_and_the_estimate_follow_the_config(fp8, format, bits):
    (fp8 / "model.safetensors").unlink()
    config = FORMATS[format].quantize({}).config | {"ignore": []}
    edit_json(fp8 / "config.json", quantization_config=json.loads(json.dumps(config)))
    spec = resolve_spec(EngineConfig(model=str(fp8), load_format="dummy"), "cpu")
    weights = [*map(spec.weights.weight, spec.architecture.weight_shapes())]
    assert [w.method.bits for w in weights if isinstance(w, QuantizedWeight)] == [bits] * 14
    assert weight_bytes(spec.architecture, None, spec.config.parallel) == sum(
        w.stored_bytes for w in weights
    )
    logprobs = answer(fp8, load_format="dummy")[0].outputs[0].token_logprobs
    assert len(set(logprobs)) == 8 and np.isfinite(logprobs).all()
