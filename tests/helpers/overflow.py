"""Small models whose weights are all finite, but whose activations overflow for one token."""

import shutil

from safetensors.torch import load_file, save_file

POISON = 77


def with_overflow(healthy, folder, weight):
    """Gives the first hidden dimension to POISON alone, in `healthy` itself. The copy in `folder`
    multiplies that dimension by 2^127 in `weight`. So without POISON both give the same bits."""
    tensors = load_file(healthy / "model.safetensors")
    for name, values in tensors.items():
        if "o_proj" in name or "down_proj" in name:
            values[..., 0, :] = 0
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][POISON, 0] = 1024
    save_file(tensors, healthy / "model.safetensors")

    values = tensors[weight]
    if values.ndim == 1:
        values[0] = 2.0**127
    else:
        values[:48, 0] = 2.0**127  # of a latent projection, that spares the rotated key
    shutil.copytree(healthy, folder)
    save_file(tensors, folder / "model.safetensors")
    return folder
