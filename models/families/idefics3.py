"""Idefics3, which SmolVLM is too: a Llama behind a SigLIP tower."""

from dataclasses import replace
from typing import Any

from tandem.core.errors import TandemError, short_repr
from tandem.core.model_config import text_settings
from tandem.models.architecture import Architecture
from tandem.models.families import llama
from tandem.models.vision import idefics3

# A nested config may be saved without the values that are Llama's defaults.
_SIZES = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def describe(settings: dict[str, Any], image_config: dict[str, Any]) -> Architecture:
    text = _SIZES | text_settings(settings)
    if (family := text.get("model_type", "llama")) != "llama":
        raise TandemError(
            f"config.json: a text_config of type {short_repr(family)} is not supported"
        )
    return replace(llama.describe(text), tower=idefics3.describe(settings, image_config))
