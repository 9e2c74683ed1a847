"""Small random models, made by transformers."""

import json

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 331
EOS = 2


def save_random_model(folder, family, shard_size="1GB", **overrides):
    """Returns the model in float32, with weights that bfloat16 holds exactly.

    The weights are far from their usual start, so that a wrong norm, bias or rotation shows.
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
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | overrides))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.normal_(1, 0.3)
        else:
            weight.data.normal_(0, 0.5 if "bias" in name else 1.2 * weight.shape[-1] ** -0.5)
        weight.data = weight.data.bfloat16().float()
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model.eval()


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in drop} | changes))
