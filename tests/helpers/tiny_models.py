"""Small random models, made by transformers."""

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


def save_random_model(folder, family, shard_size="1GB", **overrides):
    """Returns the model in float32, with weights that bfloat16 holds exactly.

    The weights are far from their usual values, so that a wrong norm, bias or rotation shows.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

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
    settings |= EXPERTS.get(family, {})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | overrides))
    model.lm_head.bias = None  # which ernie4_5_moe's use_bias adds, and Tandem refuses
    buffers = [pair for pair in model.named_buffers() if "correction_bias" in pair[0]]
    for name, weight in [*model.named_parameters(), *buffers]:
        if "norm" in name:
            weight.data.normal_(1, 0.3)
        elif "correction_bias" in name:  # about the size of the scores
            weight.data.normal_(0, 0.1)
        else:
            weight.data.normal_(0, 0.5 if "bias" in name else 1.2 * weight.shape[-1] ** -0.5)
        weight.data = weight.data.bfloat16().float()
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model.eval()


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in drop} | changes))
