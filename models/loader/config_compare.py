"""Whether two config.json files describe the same network, however each was saved."""

from dataclasses import fields
from pathlib import Path

from tandem.core.errors import TandemError, short_repr
from tandem.models.architecture import Architecture
from tandem.models.rope import RopeConfig

# What these mean for the arithmetic is in RopeConfig.
_POSITION_KEYS = {
    "max_position_embeddings",
    "original_max_position_embeddings",
    "rope_parameters",
    "rope_scaling",
}
# Experts.layers has what these mean. transformers, for one, saves an end of -1 as the last index.
_LAYER_KEYS = {
    "decoder_sparse_step",
    "mlp_only_layers",
    "moe_layer_end_index",
    "moe_layer_interval",
    "moe_layer_start_index",
}


def require_same_architecture(found: Architecture, wanted: Architecture, path: Path) -> None:
    theirs, ours = _essentials(found), _essentials(wanted)
    for name in ours | theirs:
        if theirs.get(name) != ours.get(name):
            raise TandemError(
                f"{path} is not the one that Tandem started with: {name} is "
                f"{short_repr(theirs.get(name))} and not {short_repr(ours.get(name))}"
            )


def _essentials(architecture: Architecture) -> dict[str, object]:
    config, experts = architecture.config, architecture.experts
    rope = RopeConfig.of(config).model_dump()
    if rope["rope_type"] in ("default", "linear"):
        del rope["original_max_position_embeddings"]
    heads = {"num_key_value_heads": config.kv_heads, "head_dim": config.head_size}
    traits = {f.name: getattr(architecture, f.name) for f in fields(architecture)}
    del traits["config"]
    layers = {"the list of layers with experts": experts.layers if experts else ()}
    return config.model_dump(exclude=_POSITION_KEYS | _LAYER_KEYS) | rope | heads | layers | traits
