"""What each maker's `quantization_config` says about a matrix, and what is refused."""

import json
from typing import get_args

import pytest

from tandem import TandemError
from tandem.core.config import Quantization
from tandem.core.model_files import read_config
from tandem.models.quantization.awq import AwqMethod
from tandem.models.quantization.fp4 import Mxfp4Method, Nvfp4Method
from tandem.models.quantization.fp8 import Fp8Method
from tandem.models.quantization.gptq import GptqMethod
from tandem.models.quantization.registry import CONFIGS, check_flag, read_quantization
from tandem.models.quantization.rounding import ROUNDED_FORMATS
from tandem.models.quantization.signed_integers import PackedIntMethod

GATE, QUERY = "model.layers.1.mlp.gate_proj", "model.layers.10.self_attn.q_proj"
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = AWQ | {"quant_method": "gptq"}
AUTO_ROUND = AWQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
BLOCKS, INT4 = Fp8Method(block_rows=128, group_size=128), GptqMethod.of(4, 128, is_v1=True)


def compressed(*groups, **settings):
    named = {f"group_{i}": {"targets": t, "weights": w} for i, (t, w) in enumerate(groups)}
    shared = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return shared | {"config_groups": named} | settings


def quark(weight, **settings):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}} | settings


@pytest.mark.parametrize(
    ("settings", "gate", "query"),
    [
        (FP8 | {"modules_to_not_convert": ["gate", "model.layers.1.self_attn"]}, BLOCKS, BLOCKS),
        (FP8 | {"ignored_layers": ["model.layers.1"]}, None, BLOCKS),
        (AWQ | {"modules_to_not_convert": ["q_proj"]}, AwqMethod(group_size=128), None),
        (
            {"quant_method": "AWQ", "w_bit": 4, "q_group_size": -1, "version": "GEMM"},
            *[AwqMethod()] * 2,
        ),
        (GPTQ | {"format": "gptq_v2"}, *[GptqMethod.of(4, 128, is_v1=False)] * 2),
        (
            GPTQ | {"dynamic": {r"+:.*\.1\d?\.": {"bits": 8, "group_size": 32}, "-:.*attn": {}}},
            GptqMethod.of(8, 32, is_v1=True),
            None,
        ),
        (AUTO_ROUND | {"extra_config": {GATE: {"bits": 16, "data_type": "fp"}}}, None, INT4),
        (
            AUTO_ROUND | {"packing_format": "auto_round", "extra_config": {r"attn\.": {"bits": 8}}},
            GptqMethod.of(4, 128, is_v1=False),
            GptqMethod.of(8, 128, is_v1=False),
        ),
        (
            compressed(([GATE], {"group_size": -1}), (["re:.*_proj"], {"type": "float"})),
            PackedIntMethod(element="int8"),
            Fp8Method(),
        ),
        (
            compressed((["Linear"], {"num_bits": 4, "group_size": 64, "actorder": "group"}))
            | {"ignore": ["re:.*q_proj", "model.layers.1.mlp"]},
            PackedIntMethod(element="int4", group_size=64, is_reordered=True),
            None,
        ),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.1.*"]}, None, Nvfp4Method()),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"model.layers.1.mlp": {"quant_algo": "FP8"}},
            },
            Fp8Method(),
            None,
        ),
        (
            quark(
                {"dtype": "fp4", "qscheme": "per_group"},
                layer_quant_config={
                    "*attn*": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}
                },
            ),
            Mxfp4Method(),
            Fp8Method(block_rows=1),
        ),
    ],
)
def test_each_matrix_gets_its_method(settings, gate, query):
    config = read_quantization(settings)
    assert (config.method_for(GATE), config.method_for(QUERY)) == (gate, query)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 4, "group_size": 64}, "has no quant_method"),
        ({"quant_method": ["fp8"]}, "quant_method"),
        ({"quant_method": "mxfp8"}, "quant_method 'mxfp8'"),
        (FP8 | {"fmt": "e5m2"}, "fmt is invalid"),
        (FP8 | {"weight_block_size": [128]}, r"weight_block_size \[128\]"),
        (FP8 | {"weight_block_size": [0, 128]}, "weight_block_size"),
        (AWQ | {"bits": 8}, "bits 8"),
        (AWQ | {"format": "gemv_fast"}, "format 'gemv_fast'"),
        (GPTQ | {"group_size": 0}, "group_size 0"),
        (GPTQ | {"group_size": "wide"}, "group_size is invalid"),
        (GPTQ | {"dynamic": {".*": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "no regular expression"),
        (GPTQ | {"meta": {"rotation": "hadamard"}}, "rotation 'hadamard'"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type 'mx_fp'"),
        (compressed((["Linear"], {"num_bits": 3})), "group_0's num_bits 3"),
        (compressed((["Linear"], {"type": "float", "group_size": 32})), "group_0's groups"),
        (compressed((["Linear"], {"type": "float", "num_bits": 4})), "MXFP4 and NVFP4"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        (quark({"dtype": "uint4", "qscheme": "per_group"}), "uint4"),
        (quark({"dtype": "fp4", "qscheme": "per_group", "scale_format": "e5m3"}), "'e5m3'.*; "),
        (quark([{"dtype": "fp4"}, {"dtype": "fp8_e4m3"}]), "weight in stages.*; "),
    ],
)
def test_what_cannot_be_served_is_refused(settings, message):
    with pytest.raises(TandemError, match=f"quantization_config.*{message}"):
        read_quantization(settings)


def test_the_flag_has_each_makers_names_and_no_others():
    names = {name for maker in CONFIGS.values() for name in maker.flag_values}
    assert names | set(ROUNDED_FORMATS) == set(get_args(Quantization))


def test_a_flag_for_a_stored_format_needs_that_format():
    check_flag("awq_marlin", read_quantization(AWQ))
    with pytest.raises(TandemError, match=r"--quantization awq contradicts .* 'gptq'"):
        check_flag("awq", read_quantization(GPTQ))
    with pytest.raises(TandemError, match="--quantization awq needs a checkpoint in that format"):
        check_flag("awq", None)


def test_modelopts_own_file_counts_unless_config_json_or_an_override_speaks(tmp_path):
    def name(config, overrides=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        found = read_quantization(read_config(tmp_path, overrides)["quantization_config"])
        return found and found.name

    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert name({}) == "modelopt"
    assert name({"compression_config": compressed((["Linear"], {}))}) == "compressed-tensors"
    assert name({"compression_config": {"sparsity_config": {"format": "dense"}}}) == "modelopt"
    assert name({"quantization_config": AWQ}) == "awq"
    assert name({}, {"quantization_config": None}) is None
