"""openPangu-Ultra-MoE: DeepSeek-V3 with a norm at both ends of each branch, and no groups."""

from dataclasses import replace
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from tandem.models.architecture import Architecture
from tandem.models.families.deepseek_v3 import DeepseekConfig, build_architecture, moe_spec

# The published config.json has the first names. Copies that were made for vLLM have the second.
_SYNONYMS = {
    "attention_q_lora_dim": "q_lora_rank",
    "attention_kv_lora_dim": "kv_lora_rank",
    "attention_qk_dim": "qk_nope_head_dim",
    "attention_qk_rope_dim": "qk_rope_head_dim",
    "attention_v_dim": "v_head_dim",
    "num_dense_layers": "first_k_dense_replace",
    "num_routed_experts": "n_routed_experts",
    "num_shared_experts": "n_shared_experts",
}


class PanguConfig(DeepseekConfig):
    max_position_embeddings: PositiveInt = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: PositiveFloat = 25_600_000.0
    sandwich_norm: bool = False
    router_enable_expert_bias: bool = False


def describe(settings: dict[str, Any]) -> Architecture:
    renamed = {
        name: settings[synonym] for synonym, name in _SYNONYMS.items() if synonym in settings
    }
    c = PanguConfig.parse(settings | renamed, "config.json")
    moe = moe_spec(c, has_bias=c.router_enable_expert_bias)
    if c.num_experts_per_tok == 1:  # a lone expert keeps its score
        moe = replace(moe, min_score_sum=None)
    return replace(build_architecture(c, moe, c.rms_norm_eps), sandwich_norm=c.sandwich_norm)
