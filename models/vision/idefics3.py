"""Idefics3 and SmolVLM: SigLIP on square tiles, and a projection of each token's patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt

from tandem.core.config import DeviceName
from tandem.core.model_config import ModelFile
from tandem.core.pictures import Picture
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.specs.shapes import Shapes
from tandem.models.vision.layers import TowerLoader
from tandem.models.vision.siglip import Siglip, SiglipConfig, SiglipTowerSpec
from tandem.models.vision.tower import VisionTower
from tandem.ops.tensor import Tensor

_VISION, _PROJECTION = "model.vision_model", "model.connector.modality_projection.proj"


class _Config(ModelFile):
    vision_config: dict[str, Any] = {}
    text_config: dict[str, Any] = {}
    scale_factor: PositiveInt = 2


class _TextConfig(ModelFile):
    hidden_size: PositiveInt = 4096


class _VisionConfig(SiglipConfig):
    hidden_size: PositiveInt = 1152
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 32


@dataclass(frozen=True)
class Idefics3TowerSpec(SiglipTowerSpec):
    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        merge = self.encoder.patch.merge
        return super().unsupported_features(device) | {
            f"scale_factor {merge} for {self.side} patches a side": self.side % merge != 0
        }

    def weight_shapes(self) -> Shapes:
        projection = (self.hidden, self.encoder.merged_width)
        return self.siglip_shapes(_VISION) | {f"{_PROJECTION}.weight": projection}


def describe(settings: dict[str, Any], image_config: dict[str, Any]) -> Idefics3TowerSpec:
    config = _Config.parse(settings, "config.json")
    vision = _VisionConfig.parse(config.vision_config, "config.json's vision_config")
    text = _TextConfig.parse(config.text_config, "config.json's text_config")
    encoder = vision.encoder(config.scale_factor, image_config)
    return Idefics3TowerSpec(encoder, vision.image_size, text.hidden_size)


class Idefics3Tower(VisionTower):
    def __init__(self, loader: LayerLoader, spec: Idefics3TowerSpec, max_patches: int) -> None:
        device, tokens = loader.device, max_patches // spec.patches_per_token
        self._siglip = Siglip(loader.scoped(_VISION), spec, max_patches)
        encoder = self._siglip.encoder
        self._merged = encoder.view(encoder.hidden, tokens, spec.encoder.merged_width)
        self._projection = TowerLoader(loader, tokens).linear(_PROJECTION)
        self._out = device.zeros([tokens, spec.hidden], device.activations)

    @property
    def layers_run(self) -> int:
        return self._siglip.encoder.layers_run

    def __call__(self, pictures: Sequence[Picture]) -> Tensor:
        self._siglip(pictures)
        self._projection(self._merged, self._out, sum(picture.tokens for picture in pictures))
        return self._out
