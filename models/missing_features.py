"""Why a model is not served, for those whose missing feature is known."""

from dataclasses import dataclass
from typing import Any

from tandem.core.model_config import text_settings


@dataclass(frozen=True)
class _Feature:
    name: str
    keys: tuple[str, ...]  # any of these shows it in a model_type that is not listed
    model_types: tuple[str, ...]


_FEATURES = (
    _Feature(
        "sparse attention",
        ("index_topk", "sparse_attention_config", "compress_ratios"),
        ("deepseek_v32", "deepseek_v4", "glm_moe_dsa", "minimax_m3", "minimax_m3_vl"),
    ),
    _Feature(
        "Mamba layers",
        ("ssm_state_size", "mamba_d_state", "ssm_cfg"),
        ("nemotron_h", "mamba", "mamba2", "falcon_mamba", "falcon_h1", "jamba", "bamba", "zamba2"),
    ),
    _Feature("Kimi delta attention", ("linear_attn_config",), ("kimi_linear", "kimi_k3")),
    _Feature("layers that differ in size", ("block_configs",), ("nemotron-nas",)),
    _Feature("chunked attention", (), ("llama4", "llama4_text")),
    _Feature("value heads narrower than key heads", (), ("mimo_v2_flash",)),
    _Feature("the MoonViT vision encoder", (), ("kimi_k25", "kimi_vl")),
    _Feature("alternating updates (AltUp)", (), ("gemma3n", "gemma3n_text")),
)


def find_missing_feature(settings: dict[str, Any]) -> str | None:
    """Its name, and the key that shows it."""
    given = settings | text_settings(settings)
    for feature in _FEATURES:
        if key := next((key for key in feature.keys if given.get(key)), None):
            return f"{feature.name} ({key})"
        if settings.get("model_type") in feature.model_types:
            return feature.name
    return None
