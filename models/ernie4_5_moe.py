"""ERNIE-4.5's mixture-of-experts family, as far as all of a model's layers are dense."""

from typing import Any

from pydantic import PositiveInt

from tandem.core.errors import TandemError
from tandem.models.architecture import Architecture
from tandem.models.ernie4_5 import ErnieConfig, architecture


class ErnieMoeConfig(ErnieConfig):
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt = 4
    moe_layer_start_index: int = 1
    moe_layer_end_index: int = -1  # the last layer
    moe_layer_interval: PositiveInt = 1


def describe(settings: dict[str, Any]) -> Architecture:
    config = ErnieMoeConfig.parse(settings, "config.json")
    first, last = config.moe_layer_start_index, config.moe_layer_end_index
    for layer in range(config.num_hidden_layers):
        in_range = first <= layer and (last == -1 or layer <= last)
        if in_range and (layer + 1) % config.moe_layer_interval == 0:
            raise TandemError(f"config.json: layer {layer} has experts, which are not supported")
    return architecture(config)
