"""MTP heads for the small random models."""

import numpy as np
from safetensors.numpy import load_file, save_file

from tandem.models.loader.mtp_weights import BLOCK, PROJECTION, head_shapes, with_trained_head
from tandem.models.registry import read_architecture
from tests.helpers.tiny_models import randomize, save_random_model, tiny_settings
from tests.ops.harness import bfloat16_bits, from_bits, normal


def random_head(folder, as_trained=False):
    """Head weights for the model in `folder`, large enough that a wrong norm or bias shows."""
    rng, head = np.random.default_rng(0), {}
    architecture = read_architecture(folder)
    architecture = with_trained_head(architecture) if as_trained else architecture
    for name, shape in head_shapes(architecture).items():
        if "norm" in name:
            head[name] = np.float32(rng.integers(32, 96, shape) / 64)
        else:
            scale = 0.5 if "bias" in name else 1.2 * shape[-1] ** -0.5
            head[name] = np.float32(normal(rng, *shape, scale=scale))
    return head


def save_predictable_model(folder, noise, **overrides):
    """Saves a model with an MTP head in its checkpoint. Less `noise` makes more drafts right.

    Both run the same network on the last token. All else that they see is scaled by `noise`.
    """
    reference = save_random_model(folder, "llama", **overrides)
    model, head = load_file(folder / "model.safetensors"), random_head(folder)
    model["model.embed_tokens.weight"] = np.sign(model["model.embed_tokens.weight"])  # normed
    model["lm_head.weight"] *= 2
    model["model.layers.0.mlp.down_proj.weight"] *= noise
    for weights, layer in ((model, "model.layers.0"), (model, "model.layers.1"), (head, BLOCK)):
        weights[f"{layer}.self_attn.o_proj.weight"] *= noise
    for name in head:
        if "mlp" in name or "post_attention" in name:
            head[name] = model[name.replace(BLOCK, "model.layers.1")]
    hidden = len(head[f"{PROJECTION}.weight"])
    head["model.mtp_emb_norm.0.weight"][:] = 1
    head[f"{PROJECTION}.weight"][:, :hidden] = np.eye(hidden)
    head[f"{PROJECTION}.weight"][:, hidden:] *= noise
    model = {name: from_bits(bfloat16_bits(values)) for name, values in (model | head).items()}
    save_file(model, folder / "model.safetensors")
    for name, weight in reference.named_parameters():
        weight.data = weight.new_tensor(model[name])
    return reference


def save_random_assistant(folder, family, target_settings, text=(), **top):
    """For the small random model with those settings. Returns transformers' model, in float32."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    target = tiny_settings(family, **target_settings)
    own = {"hidden_size": 64, "intermediate_size": 120, "num_attention_heads": 8}
    own |= {"num_hidden_layers": 3, "layer_types": target["layer_types"][-3:]}
    own |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": False}
    own |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = AutoConfig.for_model(
        family.replace("_text", "_assistant"),
        text_config=target | own | dict(text) | {"model_type": family},
        **{"backbone_hidden_size": target["hidden_size"]} | top,
    )
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(config)
    randomize(model)
    if clusters := model.masked_embedding:
        clusters.token_ordering = torch.randperm(target["vocab_size"])
    model.save_pretrained(folder)
    return model.eval()
