"""SigLIP, which encodes square pictures of one size. Idefics3 and Gemma 3 build on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from tandem.core.config import DeviceName
from tandem.core.model_config import ModelFile
from tandem.core.pictures import MAX_PATCHES, Picture
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.specs.shapes import Shapes
from tandem.models.vision.encoder import EncoderNames, EncoderSpec, EncoderTowerSpec, VisionEncoder
from tandem.models.vision.layers import TowerLoader, weight_and_bias_shapes
from tandem.models.vision.patches import Normalization, PatchBuffers, PatchSpec, in_token_order

_PATCHES, _POSITIONS = "embeddings.patch_embedding", "embeddings.position_embedding"
_NAMES = EncoderNames(
    blocks="encoder.layers",
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp_norm="layer_norm2",
    final_norm="post_layernorm",
)


class SiglipConfig(ModelFile):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    num_channels: PositiveInt = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6

    def encoder(self, merge: int, image_config: dict[str, Any]) -> EncoderSpec:
        return EncoderSpec(
            _NAMES,
            PatchSpec(self.patch_size, merge, Normalization(0.5, 0.5).with_settings(image_config)),
            channels=self.num_channels,
            depth=self.num_hidden_layers,
            width=self.hidden_size,
            heads=self.num_attention_heads,
            intermediate_size=self.intermediate_size,
            activation=self.hidden_act,
            eps=self.layer_norm_eps,
        )


@dataclass(frozen=True)
class SiglipTowerSpec(EncoderTowerSpec):
    """A family's spec adds the projection to the decoder."""

    image_size: int
    hidden: int  # the decoder's

    @property
    def side(self) -> int:
        """A tile's side, in patches. Pixels that are left over are ignored."""
        return self.image_size // self.patch_size

    @property
    def max_picture_patches(self) -> int:
        return self.side**2

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        patches = self.max_picture_patches
        return self.encoder.unsupported_features(device) | {
            f"a tile of {patches} patches": not 0 < patches <= MAX_PATCHES
        }

    def siglip_shapes(self, prefix: str) -> Shapes:
        width, side = self.encoder.width, self.patch_size
        return {
            **weight_and_bias_shapes(f"{prefix}.{_PATCHES}", width, 3, side, side),
            f"{prefix}.{_POSITIONS}.weight": (self.max_picture_patches, width),
            **self.encoder.weight_shapes(prefix),
        }


class Siglip:
    def __init__(self, loader: LayerLoader, spec: SiglipTowerSpec, max_patches: int) -> None:
        device, patch = loader.device, spec.encoder.patch
        tiles, vision = max_patches // spec.max_picture_patches, TowerLoader(loader, max_patches)
        self._kernels, self._size = device.kernels, spec.image_size
        self._patches = PatchBuffers(device, patch, max_patches, tiles * 3 * spec.image_size**2)
        self._embedding = vision.patch_embedding(_PATCHES, patch, device.activations)
        self._position_table = loader.unquantized_linear(_POSITIONS).weight
        tokens_per_side = spec.side // patch.merge
        row, column = in_token_order(tokens_per_side, tokens_per_side, patch.merge)
        self._positions = device.put(np.tile(row * spec.side + column, tiles).astype(np.int32))
        self.encoder = VisionEncoder(vision, spec.encoder)

    def __call__(self, pictures: Sequence[Picture]) -> None:
        """Leaves the patches in `encoder.hidden`."""
        encoder, patches, size = self.encoder, self._patches, self._size
        for picture in pictures:
            if picture.size != (1, size, size):
                raise ValueError(f"{picture.size} is not a tile of {size} x {size}")
        patches.patchify(pictures, encoder.pixels)
        self._kernels.embed(self._positions, self._position_table, encoder.residual, patches.count)
        self._embedding(encoder.pixels, encoder.delta, patches.count)
        encoder(patches, encoder.delta, None)
