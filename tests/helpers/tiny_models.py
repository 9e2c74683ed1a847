"""Small random models, made by transformers."""

import copy
import json

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 331
EOS = 2
EXPERTS = {
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 72},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 72},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 48,
        "qk_nope_head_dim": 32,
        "v_head_dim": 48,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 72,
        "n_group": 4,
        "topk_group": 2,
    },
}
WINDOW = 40  # no multiple of a block
_ALTERNATING = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
}
_RECURRENT = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SHARED_EXPERT = EXPERTS["qwen3_moe"] | {"shared_expert_intermediate_size": 56}
_MROPE = {"rope_type": "default", "rope_theta": 5000.0, "mrope_section": [3, 3, 2]}
# Caps and limits are low enough to act on these models' values.
FAMILY_SETTINGS = EXPERTS | {
    "mistral": {"sliding_window": WINDOW},
    "ministral": _ALTERNATING,
    "mixtral": {"num_experts_per_tok": 3, "intermediate_size": 72},
    "phi3": {"pad_token_id": None, "hidden_size": 384, "head_dim": 96},
    "glm4_moe": {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 72},
    "minimax_m2": {
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "intermediate_size": 72,
        "bos_token_id": None,
    },
    "gemma2": {
        "sliding_window": WINDOW,
        "query_pre_attn_scalar": 48,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 4.0,
    },
    "gemma3_text": _ALTERNATING | {"query_pre_attn_scalar": 96},
    "gemma4_text": _ALTERNATING
    | {
        "global_head_dim": 128,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 4.0,
    },
    "gemma4_unified_text": _ALTERNATING
    | {"global_head_dim": 128, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
    "gpt_oss": {
        "sliding_window": WINDOW,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "intermediate_size": 96,
        "swiglu_limit": 1.5,
    },
    "qwen3_next": _RECURRENT | _SHARED_EXPERT,
    "qwen3_5_text": _RECURRENT | {"rope_parameters": _MROPE},
    "qwen3_5_moe_text": _RECURRENT | _SHARED_EXPERT | {"rope_parameters": _MROPE},
}
# The mean and deviation of the parameters that are no matrices, by a part of their names.
# What sets Gemma 4's E2B apart.
SMALL_GEMMA4 = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 48,
    "vocab_size_per_layer_input": VOCAB + 5,
    "attention_k_eq_v": False,
}
_VECTORS = {
    "correction_bias": (0, 0.1),  # about the size of the scores
    "bias": (0, 0.5),
    "sinks": (2, 1),  # they compete with a whole window's scores
    "A_log": (-3, 1.5),  # some heads remember a few tokens, and some hundreds
    "layer_scalar": (0.8, 0.1),
    "scale": (1, 0.3),
}


def tiny_settings(family, **overrides):
    """A small model's config, at sizes that a GPU's kernels take too."""
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 128,
        "intermediate_size": 200,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 512,
        "eos_token_id": EOS,
    }
    return copy.deepcopy(settings | FAMILY_SETTINGS.get(family, {}) | overrides)


def save_random_model(folder, family, shard_size="1GB", **overrides):
    """Returns the model in float32, with weights that bfloat16 holds exactly."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **tiny_settings(family, **overrides))
    # PyTorch's fused attention would leave out a soft cap on the scores.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    model.lm_head.bias = None  # which ernie4_5_moe's use_bias adds, and Tandem refuses
    randomize(model)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model.eval()


def randomize(model):
    """Moves a new model's weights far from their usual values, so that a wrong norm, bias or
    rotation shows."""
    import torch

    stored = model.state_dict().keys()
    buffers = [
        (name, buffer)
        for name, buffer in model.named_buffers()
        if name in stored and buffer.is_floating_point()
    ]
    for name, weight in [*model.named_parameters(), *buffers]:
        if weight.ndim == 0:  # a bound of a clipped linear layer, of which some are left infinite
            weight.data = (1 + torch.rand(())) * (weight.sign() if torch.rand(()) < 0.9 else weight)
        elif "norm" in name or "_ln" in name:  # it starts as zeros where the model adds 1 to it
            weight.data.normal_(float(weight.data.any()), 0.3)
        else:
            matrix = (0, 1.2 * weight.shape[-1] ** -0.5)
            weight.data.normal_(*next((v for k, v in _VECTORS.items() if k in name), matrix))
        weight.data = weight.data.bfloat16().float()
    for module in model.modules():
        if hasattr(table := getattr(module, "embed_tokens", None), "embed_scale"):
            # Rounded as for bfloat16 weights. The last norm's factors are centred on 0, since
            # through so large a tied embedding every token would predict itself.
            table.embed_scale.data = table.embed_scale.data.bfloat16().float()
            norm = module.norm.weight.data
            norm.copy_(norm.normal_(float(norm.mean().round()) - 1, 1).bfloat16())
        if table := getattr(module, "embed_tokens_per_layer", None):
            table.embed_scale.data = table.embed_scale.data.bfloat16().float()
        if getattr(module, "scaling", None) == 1:  # Gemma 4's weights must scale the scores
            module.q_norm.weight.data /= 2 ** (module.head_dim.bit_length() // 2)
        if hasattr(module, "scalar_root_size"):  # and undo most of its router's fixed scale
            module.scale.data *= 8


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in drop} | changes))
