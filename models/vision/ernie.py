"""ERNIE-4.5-VL: a transformer for any resolution, and a resampler that merges neighbouring patches
and then two frames. An image counts as both frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat, PositiveInt

from tandem.core.config import DeviceName
from tandem.core.errors import short_repr
from tandem.core.model_config import ModelFile
from tandem.core.pictures import MAX_PATCHES, Picture
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.vision.encoder import EncoderNames, EncoderSpec, EncoderTowerSpec, VisionEncoder
from tandem.models.vision.layers import TowerLoader, weight_and_bias_shapes
from tandem.models.vision.patches import Normalization, PatchBuffers, PatchSpec
from tandem.models.vision.positions import VisionRope, rope_frequencies
from tandem.models.vision.tower import VisionTower
from tandem.ops.tensor import Tensor

_VISION, _RESAMPLER = "model.vision_model", "model.resampler_model"
_NAMES = EncoderNames("blocks", "norm1", ("attn.qkv",), "attn.proj", "norm2", final_norm="ln")
_CLIP_NORMALIZATION = Normalization(
    (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
)


class _Config(ModelFile):
    """transformers nests the decoder's settings. Baidu's files have them at the top, with the
    resampler's."""

    vision_config: dict[str, Any] = {}
    text_config: dict[str, Any] | None = None
    spatial_conv_size: PositiveInt | None = None
    temporal_conv_size: PositiveInt | None = None
    use_temporal_conv: bool = True


class _TextConfig(ModelFile):
    hidden_size: PositiveInt = 2560
    rms_norm_eps: PositiveFloat = 1e-5


class _VisionConfig(ModelFile):
    depth: PositiveInt = 32
    embed_dim: PositiveInt | None = None  # Baidu's, beside which hidden_size means nothing
    hidden_size: PositiveInt = 1280
    mlp_ratio: PositiveFloat | None = None  # Baidu's
    intermediate_size: PositiveInt = 5120
    hidden_act: str = "quick_gelu"
    num_heads: PositiveInt = 16
    in_channels: PositiveInt = 3
    patch_size: PositiveInt = 14
    spatial_merge_size: PositiveInt = 2
    temporal_merge_size: PositiveInt = 2
    rms_norm_eps: PositiveFloat = 1e-6  # of the LayerNorms
    rope_parameters: dict[str, Any] = {}


@dataclass(frozen=True)
class ErnieTowerSpec(EncoderTowerSpec):
    rope_type: str
    theta: float
    merged_side: int  # the side of the square of patches that the resampler merges
    merged_frames: int
    hidden: int  # the decoder's
    eps: float  # the decoder's, for the last norm

    @property
    def max_picture_patches(self) -> int:
        return MAX_PATCHES

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        return self.encoder.unsupported_features(device) | {
            f"vision_config's rope_type {short_repr(self.rope_type)}": self.rope_type != "axial",
            "a spatial_conv_size other than spatial_merge_size": (
                self.merged_side != self.encoder.patch.merge
            ),
            f"a temporal merge size of {self.merged_frames}": self.merged_frames != 2,
            "on a GPU, a resampler that is wider than 8,192": (
                device == "cuda" and self.encoder.merged_width > 8192
            ),
        }

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        merged = self.encoder.merged_width
        shapes = self.encoder.weight_shapes(_VISION)
        shapes[f"{_VISION}.patch_embed.proj.weight"] = (
            self.encoder.width,
            self.encoder.patch.num_values,
        )
        for name, inputs in (("spatial_linear", merged), ("temporal_linear", 2 * merged)):
            shapes |= weight_and_bias_shapes(f"{_RESAMPLER}.{name}.0", merged, inputs)
            shapes |= weight_and_bias_shapes(f"{_RESAMPLER}.{name}.2", merged, merged)
            shapes |= weight_and_bias_shapes(f"{_RESAMPLER}.{name}.3", merged)
        shapes |= weight_and_bias_shapes(f"{_RESAMPLER}.mlp", self.hidden, merged)
        return shapes | {f"{_RESAMPLER}.after_norm.weight": (self.hidden,)}


def describe(settings: dict[str, Any], image_config: dict[str, Any]) -> ErnieTowerSpec:
    config = _Config.parse(settings, "config.json")
    vision = _VisionConfig.parse(config.vision_config, "config.json's vision_config")
    rope = VisionRope.parse(vision.rope_parameters, "config.json's vision_config")
    text = _TextConfig.parse(config.text_config or settings, "config.json")
    width = vision.embed_dim or vision.hidden_size
    encoder = EncoderSpec(
        _NAMES,
        PatchSpec(
            vision.patch_size,
            vision.spatial_merge_size,
            _CLIP_NORMALIZATION.with_settings(image_config),
        ),
        channels=vision.in_channels,
        depth=vision.depth,
        width=width,
        heads=vision.num_heads,
        intermediate_size=(
            int(width * vision.mlp_ratio) if vision.mlp_ratio else vision.intermediate_size
        ),
        activation=vision.hidden_act,
        eps=vision.rms_norm_eps,
    )
    frames = config.temporal_conv_size or vision.temporal_merge_size
    return ErnieTowerSpec(
        encoder,
        rope.kind,
        rope.rope_theta,
        merged_side=config.spatial_conv_size or vision.spatial_merge_size,
        merged_frames=frames if config.use_temporal_conv else 1,
        hidden=text.hidden_size,
        eps=text.rms_norm_eps,
    )


class _Merger:
    def __init__(self, loader: TowerLoader, eps: float) -> None:
        self._kernels = loader.base.device.kernels
        self._up, self._down = loader.linear("0"), loader.linear("2")
        self._norm = loader.norm("3", eps)

    def __call__(self, x: Tensor, scratch: Tensor, out: Tensor, rows: int) -> None:
        """`scratch` may be x, but not out."""
        self._up(x, out, rows)
        self._kernels.activate(out, "gelu", rows)
        self._down(out, scratch, rows)
        self._norm(None, scratch, out, rows)


class ErnieTower(VisionTower):
    def __init__(self, loader: LayerLoader, spec: ErnieTowerSpec, max_patches: int) -> None:
        self._device = device = loader.device
        patch, tokens = spec.encoder.patch, max_patches // spec.patches_per_token
        vision = TowerLoader(loader.scoped(_VISION), max_patches)
        self._patches = PatchBuffers(device, patch, max_patches, max_patches * patch.num_values)
        self._embedding = vision.patch_embedding("patch_embed.proj", patch, "float32")
        self._encoder = encoder = VisionEncoder(vision, spec.encoder)
        self._frequencies = rope_frequencies(device, spec.encoder.head_size, spec.theta)

        resampler = TowerLoader(loader.scoped(_RESAMPLER), tokens)
        self._spatial = _Merger(resampler.scoped("spatial_linear"), spec.encoder.eps)
        self._temporal = _Merger(resampler.scoped("temporal_linear"), spec.encoder.eps)
        self._projection = resampler.linear("mlp")
        self._norm = resampler.base.norm("after_norm", spec.eps)
        merged = spec.encoder.merged_width
        self._hidden = encoder.view(encoder.hidden, tokens, merged)
        self._merged = encoder.view(encoder.delta, tokens, merged)
        self._halves = encoder.view(encoder.scratch, 2 * tokens, merged)
        self._pairs = encoder.view(encoder.scratch, tokens, 2 * merged)
        self._half_rows = device.zeros([2 * tokens], "int32")  # the row to gather into each half
        self._out = device.zeros([tokens, spec.hidden], device.activations)

    @property
    def layers_run(self) -> int:
        return self._encoder.layers_run

    def __call__(self, pictures: Sequence[Picture]) -> Tensor:
        encoder, patches, kernels = self._encoder, self._patches, self._device.kernels
        tokens = sum(picture.tokens for picture in pictures)
        patches.patchify(pictures, encoder.pixels)
        self._device.write(self._half_rows, _frame_rows(pictures))
        self._embedding(encoder.pixels, encoder.residual, patches.count)
        encoder(patches, None, self._frequencies)
        rows = sum(picture.size.frames * picture.tokens for picture in pictures)
        self._spatial(self._hidden, self._hidden, self._merged, rows)
        kernels.gather(self._half_rows, self._merged, self._halves, 2 * tokens)
        self._temporal(self._pairs, self._hidden, self._merged, tokens)
        self._projection(self._merged, self._out, tokens)
        kernels.norm_in_place(self._out, self._norm.weight, self._norm.eps, tokens)
        return self._out


def _frame_rows(pictures: Sequence[Picture]) -> NDArray[np.int32]:
    """[tokens, 2]: each token's row in its picture's first frame, and in its last."""
    parts, start = [], 0
    for picture in pictures:
        frames, tokens = picture.size.frames, picture.tokens
        if frames not in (1, 2):
            raise ValueError(f"a picture has one frame or two, not {frames}")
        parts.append(np.add.outer(start + np.arange(tokens), [0, (frames - 1) * tokens]))
        start += frames * tokens
    return np.concatenate(parts).astype(np.int32)
