"""What each maker's library is asked to write. This module imports none of them."""

import random
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.helpers.tiny_models import VOCAB

LIBRARIES = Path(sys.prefix, "quantizers")  # where `make test` installs them
CALIBRATION = [random.Random(seed).choices(range(VOCAB), k=64) for seed in range(8)]
_SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
# A token takes every expert: each is then calibrated, and a GPU has no near tie to decide.
_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 128}
_LATENT = {"q_lora_rank": 64, "qk_nope_head_dim": 64, "v_head_dim": 64, "num_key_value_heads": 2}
MODELS = {
    "llama": _SIZES | {"num_key_value_heads": 1},
    "qwen2": _SIZES | {"tie_word_embeddings": True},  # with biases
    "qwen3_moe": _SIZES | _EXPERTS | {"num_experts": 4, "num_hidden_layers": 1},
    "deepseek_v3": _SIZES | _EXPERTS | _LATENT | {"n_routed_experts": 4, "n_group": 2},
}


@dataclass(frozen=True)
class Recipe:
    writer: str  # the module of this package whose `write` takes the settings
    family: str
    settings: dict


def _recipes(writer, cases):
    return {
        f"{writer.replace('_', '-')}-{name}": Recipe(writer, family, settings)
        for name, (family, settings) in cases.items()
    }


_ASYMMETRIC = {"sym": False, "group_size": 32}
_MIXED = {r"-:.*\.0\.self_attn": {}, r"+:.*down_proj": {"bits": 8, "group_size": 64}}
_LAYERS = {"model.layers.0.mlp.down_proj": {"bits": 16}, "o_proj": {"bits": 8, "group_size": 64}}

# A name has "fp8" in it if some weights are FP8, which widens a GPU's tolerance.
RECIPES = {
    **_recipes(
        "gptq",
        {
            "act-order-asym": ("qwen2", _ASYMMETRIC | {"desc_act": True}),
            "v2-dynamic": ("llama", {"format": "gptq_v2", "dynamic": _MIXED}),
            "moe-lm-head": ("qwen3_moe", {"group_size": 64, "desc_act": True, "lm_head": True}),
            "as-awq": ("llama", {"method": "awq", "format": "gemm"}),  # symmetric
        },
    ),
    **_recipes(
        "awq",
        {
            "g128": ("qwen2", {"q_group_size": 128}),
            "g32-skipping": ("llama", {"q_group_size": 32, "modules_to_not_convert": ["o_proj"]}),
        },
    ),
    **_recipes(
        "modelopt",
        {
            "fp8": ("qwen2", {"preset": "FP8_DEFAULT_CFG", "has_kv_scales": True}),
            "fp8-channel": ("llama", {"preset": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}),
            "fp8-block": ("qwen2", {"preset": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"}),
            "fp8-moe": ("qwen3_moe", {"preset": "FP8_DEFAULT_CFG"}),
            "nvfp4": ("llama", {"preset": "NVFP4_DEFAULT_CFG", "has_kv_scales": True}),
            "nvfp4-weights": ("llama", {"preset": "W4A16_NVFP4_CFG"}),
            "nvfp4-experts": ("qwen3_moe", {"preset": "NVFP4_EXPERTS_ONLY_CFG"}),
            "nvfp4-deepseek": ("deepseek_v3", {"preset": "NVFP4_DEFAULT_CFG"}),
            "nvfp4-fp8": ("llama", {"preset": "NVFP4_MLP_ONLY_CFG", "in_fp8": "*self_attn*"}),
            "mxfp4": ("llama", {"preset": "MXFP4_MLP_WEIGHT_ONLY_CFG"}),
        },
    ),
    **_recipes(
        "autoround",
        {
            "mixed": ("llama", {"format": "auto_round", "layer_config": _LAYERS}),
            "asym": ("qwen2", _ASYMMETRIC | {"format": "auto_round:gptqmodel"}),
            "awq-packing": ("llama", _ASYMMETRIC | {"format": "auto_round"}),
            "as-gptq": ("llama", {"format": "auto_gptq", "layer_config": _LAYERS}),
            "as-awq-moe": ("qwen3_moe", {"format": "auto_awq"}),
        },
    ),
    **_recipes(
        "quark",
        {
            "fp8": ("qwen2", {"scheme": "fp8", "kv_cache_scheme": "fp8"}),
            "fp8-channel-moe": ("qwen3_moe", {"scheme": "ptpc_fp8"}),
            "mxfp4-fp8": ("llama", {"scheme": "mxfp4", "layer_config": {"*self_attn*": "fp8"}}),
        },
    ),
}

# The formats of our own packers, for which a writer's `pack` also saves one matrix.
PACKERS = {
    "gptq": (
        "gptq",
        "gptq-asym-g32-act-order",
        "gptq-v2-asym-g64",
        "gptq-rows",
        "gptq-8bit-asym-act-order",
        "gptq-8bit-v2-asym-g32",
    ),
    "awq": ("awq", "awq-g64"),
    "modelopt": ("modelopt-fp8", "modelopt-nvfp4"),
}
PACKED = "packed-{}.safetensors"
