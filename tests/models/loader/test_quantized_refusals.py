"""Quantized checkpoints that cannot be served are refused before anything starts."""

import json
import re
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from transformers import BitsAndBytesConfig

from tandem import TandemError
from tandem.core.config import ServeConfig
from tandem.engine.spec_resolution import prepare_spec
from tests.helpers.quantized.checkpoint import UNPACKED, edit_tensors
from tests.helpers.quantized.models import save_quantized_model
from tests.helpers.tiny_models import edit_json
from tests.test_cli import one_line, serve_error

DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    @cache
    def original(format, family, **overrides):
        save_quantized_model(
            folder := tmp_path_factory.mktemp("model"), family, format, **overrides
        )
        return folder

    return original


@pytest.fixture
def checkpoint(originals, tmp_path):
    """Gives a copy to spoil."""

    def copy(format, family="llama", **overrides):
        source, ignore = originals(format, family, **overrides), shutil.ignore_patterns(UNPACKED)
        return shutil.copytree(source, tmp_path / "model", ignore=ignore)

    return copy


def assert_refused(folder, *parts, **settings):
    """`tandem serve` calls `prepare_spec` before it starts Ray."""
    with pytest.raises(TandemError) as error:
        prepare_spec(ServeConfig(model=str(folder), device="cpu", **settings))
    message = one_line(str(error.value)).replace(str(folder), "FOLDER")
    print(message)
    for part in parts:
        assert part in message
    assert re.search(r"; \w+ ", message), "it does not say what to do"


def edit_quantization(folder, **changes):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=config | changes)
    (folder / "quantize_config.json").unlink(missing_ok=True)


def test_bitsandbytes_is_refused(tiny_llama, tmp_path):
    config = BitsAndBytesConfig(load_in_8bit=True).to_dict()
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    edit_json(folder / "config.json", quantization_config=config)
    assert_refused(folder, "quant_method", "bitsandbytes", "awq")


@pytest.mark.parametrize("has_config", [False, True])
def test_a_folder_of_gguf_files_is_refused(tiny_llama, tmp_path, has_config):
    (tmp_path / "tiny-Q4_K_M.gguf").write_bytes(b"GGUF\3\0\0\0" + bytes(16))
    if has_config:
        shutil.copy(tiny_llama / "config.json", tmp_path)
    assert_refused(tmp_path, "GGUF", "safetensors")


SCALES = [
    ("fp8-block", "weight_scale_inv"),
    ("fp8-tensor-static", "weight_scale"),
    ("awq", "scales"),
    ("awq", "qzeros"),
    ("gptq-act-order", "scales"),
    ("gptq-act-order", "g_idx"),
    ("ct-w8a8", "weight_scale"),
    ("ct-w4a16-asym-g32", "weight_zero_point"),
    ("ct-w4a16-act-order", "weight_g_idx"),
    ("ct-nvfp4", "weight_scale"),
    ("ct-nvfp4", "weight_global_scale"),
    ("modelopt-nvfp4", "weight_scale_2"),
]


@pytest.mark.parametrize(("format", "name"), SCALES)
def test_a_missing_scale_is_named(checkpoint, format, name):
    edit_tensors(folder := checkpoint(format), {f"{DOWN}.{name}": None})
    assert_refused(folder, f"{DOWN}.{name}")


@pytest.mark.parametrize(("format", "name"), SCALES)
def test_a_misshapen_scale_is_named_with_its_shape(checkpoint, format, name):
    """A matrix is transposed, which keeps its size."""
    folder = checkpoint(format)
    scale = load_file(folder / "model.safetensors")[f"{DOWN}.{name}"]
    wrong = scale.T if scale.ndim == 2 and scale.shape[1] > 1 else scale.flatten().repeat(3)
    edit_tensors(folder, {f"{DOWN}.{name}": wrong})
    assert_refused(folder, f"{DOWN}.{name}", str(list(wrong.shape)))


@pytest.mark.parametrize(
    "module", ["model.layers.1.mlp.experts.5.up_proj", "model.layers.2.self_attn.o_proj"]
)
def test_a_missing_scale_of_an_expert_or_a_head_is_named(checkpoint, module):
    folder = checkpoint("fp8-block", "deepseek_v3", has_head=True)
    edit_tensors(folder, {f"{module}.weight_scale_inv": None})
    assert_refused(folder, f"{module}.weight_scale_inv", speculative="mtp")


@pytest.mark.parametrize("format", ["fp8-block", "awq", "ct-w8a8"])
def test_quantized_tensors_without_their_config_are_refused(checkpoint, format):
    edit_json((folder := checkpoint(format)) / "config.json", drop=["quantization_config"])
    assert_refused(folder, "model.layers.0.", "quantization_config")


@pytest.mark.parametrize(
    ("format", "changes", "part"),
    [
        ("gptq", {"bits": 3}, "bits"),
        ("gptq", {"bits": 8}, "qweight"),
        ("gptq", {"group_size": 64}, "model.layers.0."),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format"),
        ("awq", {"version": "gemv"}, "version"),
        ("awq", {"group_size": 48}, "group_size"),
        ("fp8-block", {"weight_block_size": [96, 96]}, "weight_block_size"),
        ("ct-w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("ct-w4a16", {"ignore": ["re:(lm_head"]}, "(lm_head"),
        ("ct-w4a16", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, "quant_algo"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(checkpoint, format, changes, part):
    edit_quantization(folder := checkpoint(format), **changes)
    assert_refused(folder, part)


@pytest.mark.parametrize("format", ["awq", "gptq", "fp8-block", "ct-w4a16"])
def test_groups_that_the_ranks_cannot_divide_are_refused(checkpoint, format):
    folder = checkpoint(format, intermediate_size=384)
    assert_refused(
        folder, "--tensor-parallel-size", "128", "model allows 1", tensor_parallel_size=2
    )


@pytest.mark.parametrize(
    ("format", "flag", "method"),
    [("awq", "fp8", "awq"), ("fp8-block", "wint4", "fp8"), ("gptq", "wint8", "gptq")],
)
def test_a_flag_that_contradicts_the_checkpoint_is_refused(checkpoint, format, flag, method):
    assert_refused(checkpoint(format), f"--quantization {flag}", method, quantization=flag)


def test_a_flag_that_repeats_the_checkpoint_is_accepted(checkpoint):
    prepare_spec(ServeConfig(model=str(checkpoint("fp8-block")), device="cpu", quantization="fp8"))


def test_the_command_gives_one_line_and_starts_no_cluster(checkpoint, tmp_path):
    edit_tensors(folder := checkpoint("awq"), {f"{DOWN}.scales": torch.ones(3).half()})
    (logs := tmp_path / "ray").mkdir()
    assert f"{DOWN}.scales" in one_line(
        serve_error(folder, "--device", "cpu", RAY_TMPDIR=str(logs))
    )
    assert not list(logs.iterdir())
