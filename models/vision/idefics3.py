"""Idefics3 and SmolVLM: SigLIP on square tiles, and a projection of each token's patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from tandem.core.config import DeviceName
from tandem.core.model_config import ModelFile
from tandem.core.pictures import MAX_PATCHES, Picture
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.vision.encoder import EncoderNames, EncoderSpec, VisionEncoder
from tandem.models.vision.layers import TowerLoader, weight_and_bias_shapes
from tandem.models.vision.patches import Normalization, PatchBuffers, PatchSpec, in_token_order
from tandem.ops.tensor import Tensor

_VISION, _PROJECTION = "model.vision_model", "model.connector.modality_projection.proj"
_PATCHES, _POSITIONS = "embeddings.patch_embedding", "embeddings.position_embedding"
_NAMES = EncoderNames(
    blocks="encoder.layers",
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    final_norm="post_layernorm",
)


class _Config(ModelFile):
    vision_config: dict[str, Any] = {}
    text_config: dict[str, Any] = {}
    scale_factor: PositiveInt = 2


class _TextConfig(ModelFile):
    hidden_size: PositiveInt = 4096


class _VisionConfig(ModelFile):
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 16
    num_channels: PositiveInt = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6


@dataclass(frozen=True)
class Idefics3TowerSpec:
    encoder: EncoderSpec
    image_size: int
    hidden: int  # the decoder's

    @property
    def patch_size(self) -> int:
        return self.encoder.patch.side

    @property
    def patches_per_token(self) -> int:
        return self.encoder.patch.merge**2

    @property
    def side(self) -> int:
        """A tile's side, in patches. Pixels that are left over are ignored."""
        return self.image_size // self.patch_size

    @property
    def max_picture_patches(self) -> int:
        return self.side**2

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        merge = self.encoder.patch.merge
        return self.encoder.unsupported_features(device) | {
            f"a tile of {self.max_picture_patches} patches": not 0
            < self.max_picture_patches
            <= MAX_PATCHES,
            f"scale_factor {merge} for {self.side} patches a side": self.side % merge != 0,
        }

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        width, side = self.encoder.width, self.patch_size
        return {
            **weight_and_bias_shapes(f"{_VISION}.{_PATCHES}", width, 3, side, side),
            f"{_VISION}.{_POSITIONS}.weight": (self.max_picture_patches, width),
            **self.encoder.weight_shapes(_VISION),
            f"{_PROJECTION}.weight": (self.hidden, self.encoder.merged_width),
        }


def describe(settings: dict[str, Any], image_config: dict[str, Any]) -> Idefics3TowerSpec:
    config = _Config.parse(settings, "config.json")
    vision = _VisionConfig.parse(config.vision_config, "config.json's vision_config")
    text = _TextConfig.parse(config.text_config, "config.json's text_config")
    encoder = EncoderSpec(
        _NAMES,
        PatchSpec(
            vision.patch_size,
            config.scale_factor,
            Normalization(0.5, 0.5).with_settings(image_config),
        ),
        channels=vision.num_channels,
        depth=vision.num_hidden_layers,
        width=vision.hidden_size,
        heads=vision.num_attention_heads,
        intermediate_size=vision.intermediate_size,
        activation=vision.hidden_act,
        eps=vision.layer_norm_eps,
    )
    return Idefics3TowerSpec(encoder, vision.image_size, text.hidden_size)


class Idefics3Tower:
    def __init__(self, loader: LayerLoader, spec: Idefics3TowerSpec, max_patches: int) -> None:
        device, patch = loader.device, spec.encoder.patch
        tiles = max_patches // spec.max_picture_patches
        tokens = max_patches // spec.patches_per_token
        vision = TowerLoader(loader.scoped(_VISION), max_patches)
        self._kernels, self._spec = device.kernels, spec
        self._patches = PatchBuffers(device, patch, max_patches, tiles * 3 * spec.image_size**2)
        self._embedding = vision.patch_embedding(_PATCHES, patch.padded_values, device.activations)
        self._position_table = vision.base.unquantized_linear(_POSITIONS).weight
        row, column = in_token_order(
            spec.side // patch.merge, spec.side // patch.merge, patch.merge
        )
        self._positions = device.put(np.tile(row * spec.side + column, tiles).astype(np.int32))
        self._encoder = encoder = VisionEncoder(vision, spec.encoder)
        self._merged = encoder.view(encoder.hidden, tokens, spec.encoder.merged_width)
        self._projection = TowerLoader(loader, tokens).linear(_PROJECTION)
        self._out = device.zeros([tokens, spec.hidden], device.activations)

    @property
    def layers_run(self) -> int:
        return self._encoder.layers_run

    def __call__(self, pictures: Sequence[Picture]) -> Tensor:
        encoder, patches, side = self._encoder, self._patches, self._spec.image_size
        for picture in pictures:
            if picture.size != (1, side, side):
                raise ValueError(f"{picture.size} is not a tile of {side} x {side}")
        patches.patchify(pictures, encoder.pixels)
        self._kernels.embed(self._positions, self._position_table, encoder.residual, patches.count)
        self._embedding(encoder.pixels, encoder.delta, patches.count)
        encoder(patches, encoder.delta, None)
        self._projection(self._merged, self._out, sum(picture.tokens for picture in pictures))
        return self._out
