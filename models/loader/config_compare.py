"""Checks that two config.json files describe the same network, however each was saved."""

from dataclasses import fields
from pathlib import Path

from tandem.core.errors import TandemError, short_repr
from tandem.models.architecture import Architecture
from tandem.models.rope import RopeConfig

# These are compared through RopeConfig, which holds their effect on the arithmetic.
_POSITION_KEYS = {
    "max_position_embeddings",
    "original_max_position_embeddings",
    "rope_parameters",
    "rope_scaling",
}
# These are compared through MoESpec.layers, since tools differ in how they save them:
# transformers writes an end of -1 as the last index.
_LAYER_KEYS = {
    "decoder_sparse_step",
    "mlp_only_layers",
    "moe_layer_end_index",
    "moe_layer_interval",
    "moe_layer_start_index",
}


def require_same_architecture(found: Architecture, expected: Architecture, path: Path) -> None:
    new, running = _comparable_settings(found), _comparable_settings(expected)
    for name in running | new:
        if new.get(name) != running.get(name):
            raise TandemError(
                f"{path} is not the one that Tandem started with: {name} is "
                f"{short_repr(new.get(name))} and not {short_repr(running.get(name))}"
            )


def _comparable_settings(architecture: Architecture) -> dict[str, object]:
    config, experts = architecture.config, architecture.experts
    rope = RopeConfig.of(config).model_dump()
    if rope["rope_type"] in ("default", "linear"):
        del rope["original_max_position_embeddings"]
    heads = {"num_key_value_heads": config.kv_heads, "head_dim": config.head_size}
    traits = {f.name: getattr(architecture, f.name) for f in fields(architecture)}
    del traits["config"]
    layers = {"the list of layers with experts": experts.layers if experts else ()}
    return config.model_dump(exclude=_POSITION_KEYS | _LAYER_KEYS) | rope | heads | layers | traits
