"""Gemma 3: SigLIP on one square, then the mean of each token's patches, a norm and a projection."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt

from tandem.core.config import DeviceName
from tandem.core.errors import short_repr
from tandem.core.model_config import ModelFile
from tandem.core.pictures import Picture
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.specs.shapes import Shapes
from tandem.models.specs.stored_layout import StoredLayout
from tandem.models.vision.layers import TowerLoader
from tandem.models.vision.siglip import Siglip, SiglipConfig, SiglipTowerSpec
from tandem.models.vision.tower import VisionTower
from tandem.ops.tensor import Tensor

_VISION, _SIGLIP = "model.vision_tower.vision_model", "siglip_vision_model"
_NORM = "model.multi_modal_projector.mm_soft_emb_norm"
_PROJECTION = "model.multi_modal_projector.mm_input_projection_weight"
# transformers 5 saves SigLIP one level higher than it was published. Gemma does not run its head.
_PARTS = ("embeddings", "encoder", "post_layernorm", "head")
STORED = StoredLayout(
    renames={f"model.vision_tower.{part}": f"{_VISION}.{part}" for part in _PARTS},
    unused=(f"{_VISION}.head.",),
)


class _Config(ModelFile):
    vision_config: dict[str, Any] = {}
    text_config: dict[str, Any] = {}
    mm_tokens_per_image: PositiveInt = 256


class _TextConfig(ModelFile):
    hidden_size: PositiveInt = 2304


class _VisionConfig(SiglipConfig):
    model_type: str = _SIGLIP


@dataclass(frozen=True)
class Gemma3TowerSpec(SiglipTowerSpec):
    tokens: int  # of a picture
    model_type: str

    @property
    def is_bidirectional(self) -> bool:
        return True

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        return super().unsupported_features(device) | {
            f"a vision_config of type {short_repr(self.model_type)}": self.model_type != _SIGLIP,
            f"mm_tokens_per_image {self.tokens} for {self.side} patches a side": (
                self.tokens * self.patches_per_token != self.max_picture_patches
            ),
        }

    def weight_shapes(self) -> Shapes:
        width = self.encoder.width
        projector: Shapes = {f"{_NORM}.weight": (width,), _PROJECTION: (width, self.hidden)}
        return self.siglip_shapes(_VISION) | projector


def describe(settings: dict[str, Any], image_config: dict[str, Any]) -> Gemma3TowerSpec:
    config = _Config.parse(settings, "config.json")
    vision = _VisionConfig.parse(config.vision_config, "config.json's vision_config")
    text = _TextConfig.parse(config.text_config, "config.json's text_config")
    tokens = config.mm_tokens_per_image
    merge = max(vision.image_size // vision.patch_size // math.isqrt(tokens), 1)
    encoder = vision.encoder(merge, image_config)
    return Gemma3TowerSpec(encoder, vision.image_size, text.hidden_size, tokens, vision.model_type)


class Gemma3Tower(VisionTower):
    def __init__(self, loader: LayerLoader, spec: Gemma3TowerSpec, max_patches: int) -> None:
        device, tokens = loader.device, max_patches // spec.patches_per_token
        self._kernels, self._spec = device.kernels, spec
        self._siglip = Siglip(loader.scoped(_VISION), spec, max_patches)
        self._norm = loader.norm(_NORM, spec.encoder.eps, 1.0)
        self._projection = TowerLoader(loader, tokens).transposed_linear(_PROJECTION)
        self._out = device.zeros([tokens, spec.hidden], device.activations)

    @property
    def layers_run(self) -> int:
        return self._siglip.encoder.layers_run

    def __call__(self, pictures: Sequence[Picture]) -> Tensor:
        encoder, tokens = self._siglip.encoder, sum(picture.tokens for picture in pictures)
        self._siglip(pictures)
        pooled = encoder.residual
        self._kernels.pool_patches(
            None, encoder.hidden, self._spec.patches_per_token, pooled, tokens
        )
        self._norm(pooled, None, encoder.hidden, tokens)
        self._projection(encoder.hidden, self._out, tokens)
        return self._out
