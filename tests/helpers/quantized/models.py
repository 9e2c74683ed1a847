"""Small random models in each quantized format, and their references in transformers."""

import torch
from transformers import AutoModelForCausalLM

from tests.helpers.agreement import TOLERANCE
from tests.helpers.mtp_heads import random_head
from tests.helpers.quantized.checkpoint import edit_tensors, quantize_checkpoint, vary_magnitudes
from tests.helpers.quantized.compressed import CompressedTensors, scheme
from tests.helpers.quantized.fp8 import Fp8, Fp8Blocks
from tests.helpers.quantized.integers import Awq, Gptq
from tests.helpers.quantized.modelopt import ModelOpt
from tests.helpers.tiny_models import EXPERTS, save_random_model

# The largest difference in a logprob, where a GPU rounds the inputs of FP8 weights to E4M3.
FP8_INPUT_TOLERANCE = 0.5


def _preset(name, **weights):
    return CompressedTensors([scheme(name, **weights)])


FORMATS = {
    "fp8-tensor-static": Fp8("static"),
    "fp8-tensor-dynamic": Fp8(),
    "fp8-channel": Fp8(per_channel=True),
    "fp8-block": Fp8Blocks(),
    "fp8-block-skipping": Fp8Blocks(skipped=("model.layers.1.mlp.down_proj",)),
    "awq": Awq(),
    "awq-g32-skipping": Awq(32, skipped=("layers.0.self_attn",)),
    "awq-g64": Awq(64),
    "gptq": Gptq(has_zero_biases=True),
    "gptq-act-order": Gptq(desc_act=True),
    "gptq-asym-g32-act-order": Gptq(group_size=32, sym=False, desc_act=True),
    "gptq-v2-asym-g64": Gptq(group_size=64, sym=False, checkpoint_format="gptq_v2"),
    "gptq-rows": Gptq(group_size=-1, desc_act=True),
    "gptq-8bit-rows": Gptq(8, group_size=-1),
    "gptq-8bit-asym-act-order": Gptq(8, sym=False, desc_act=True),
    "gptq-8bit-v2-asym-g32": Gptq(8, group_size=32, sym=False, checkpoint_format="gptq_v2"),
    "ct-fp8-tensor-kv": CompressedTensors([scheme("FP8")], has_kv_scales=True),
    "ct-fp8-channel": _preset("FP8_DYNAMIC"),
    "ct-fp8-block": _preset("FP8_BLOCK"),
    "ct-w8a8": _preset("W8A8"),
    "ct-w8a16": _preset("W8A16"),
    "ct-w4a16": _preset("W4A16", actorder="weight"),
    "ct-w4a16-rows": _preset("W4A16", strategy="channel", group_size=None),
    "ct-w4a16-asym-g32": _preset("W4A16_ASYM", group_size=32),
    "ct-w4a16-act-order": CompressedTensors([scheme("W4A16")], has_group_order=True),
    "ct-nvfp4": _preset("NVFP4"),
    "ct-mxfp4": _preset("MXFP4A16"),
    "ct-ignoring": CompressedTensors(
        [scheme("W4A16")],
        ignore=[
            "lm_head",
            "re:.*mlp.gate$",
            r"re:.*\.0\.self_attn",
            "model.layers.1.mlp.down_proj",
        ],
    ),
    "ct-mixed-fp8-nvfp4": CompressedTensors(
        [scheme("FP8_DYNAMIC", "re:.*self_attn.*", "re:.*down_proj"), scheme("NVFP4A16")]
    ),
    "modelopt-fp8": ModelOpt("FP8", is_in_config=False),
    "modelopt-nvfp4": ModelOpt("NVFP4", excluded=("model.layers.0.self_attn*",)),
}

# Two ranks get whole groups of 128 inputs.
SIZES = {"hidden_size": 256, "intermediate_size": 512}
_LATENT = {"q_lora_rank": 128, "qk_nope_head_dim": 128, "v_head_dim": 128}
# bfloat16 may decide a near tie between experts the other way, so on a GPU a token takes all.
_ALL_EXPERTS = {
    "qwen3_moe": {"num_experts_per_tok": 8},
    "ernie4_5_moe": {"moe_k": 8},
    "deepseek_v3": {"num_experts_per_tok": 8, "topk_group": 4},
}


def save_quantized_model(folder, family, format, device="cpu", has_head=False, **overrides):
    """Returns the same checkpoint, unpacked to float32 and loaded by transformers."""
    settings = SIZES | ({"moe_intermediate_size": 256} if family in EXPERTS else {})
    settings |= _LATENT if family == "deepseek_v3" else {}
    settings |= _ALL_EXPERTS.get(family, {}) if device == "cuda" else {}
    save_random_model(folder, family, **settings | overrides)
    if has_head:
        edit_tensors(folder, {name: torch.tensor(x) for name, x in random_head(folder).items()})
    vary_magnitudes(folder)
    return load_reference(quantize_checkpoint(folder, FORMATS[format]))


def sample_matrix():
    """A module's name and its weight, to compare two packers with."""
    weight = torch.randn(96, 384, generator=torch.Generator().manual_seed(0)) / 20
    return "model.layers.1.mlp.down_proj", weight.bfloat16().float()


def load_reference(folder, loader=AutoModelForCausalLM):
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return model


def tolerance(format, device):
    """`device` is an open one."""
    if "fp8" in format and device.kernels.has_fp8_inputs():
        return FP8_INPUT_TOLERANCE
    return TOLERANCE[device.name]
