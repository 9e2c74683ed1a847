"""Qwen3-VL and Qwen3.5: a transformer for any resolution, whose patches span two frames, and an MLP
that merges neighbouring patches.

Qwen3-VL also merges the outputs of some earlier blocks. The decoder adds these deep-stack features
to the outputs of its first layers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from tandem.core.config import DeviceName
from tandem.core.errors import TandemError, short_repr
from tandem.core.model_config import ModelFile
from tandem.core.pictures import MAX_PATCHES, Picture
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.specs.shapes import Shapes
from tandem.models.vision.encoder import EncoderNames, EncoderSpec, EncoderTowerSpec, VisionEncoder
from tandem.models.vision.layers import TowerLoader, weight_and_bias_shapes
from tandem.models.vision.patches import Normalization, PatchBuffers, PatchSpec, in_token_order
from tandem.models.vision.positions import PositionEmbedding, Taps, VisionRope, rope_frequencies
from tandem.models.vision.tower import VisionTower
from tandem.ops.tensor import Tensor

_VISION, _EPS = "model.visual", 1e-6
_NAMES = EncoderNames("blocks", "norm1", ("attn.qkv",), "attn.proj", "norm2", "merger.norm")


class _Config(ModelFile):
    vision_config: dict[str, Any] = {}


class _VisionConfig(ModelFile):
    depth: PositiveInt = 27
    hidden_size: PositiveInt = 1152
    hidden_act: str = "gelu_pytorch_tanh"
    intermediate_size: PositiveInt = 4304
    num_heads: PositiveInt = 16
    in_channels: PositiveInt = 3
    patch_size: PositiveInt = 16
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    out_hidden_size: PositiveInt = 3584
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: tuple[NonNegativeInt, ...] | None = None
    rope_parameters: dict[str, Any] = {}


@dataclass(frozen=True)
class Qwen3VLTowerSpec(EncoderTowerSpec):
    rope_type: str
    theta: float
    position_embeddings: int  # a square grid, which is stretched over each picture
    deepstack_blocks: tuple[int, ...]
    hidden: int  # the decoder's

    @property
    def max_picture_patches(self) -> int:
        return MAX_PATCHES

    @property
    def deepstack_layers(self) -> int:
        return len(self.deepstack_blocks)

    @property
    def mergers(self) -> list[str]:
        """Their names, in the order of a token's features."""
        return ["merger", *(f"deepstack_merger_list.{i}" for i in range(self.deepstack_layers))]

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        encoder, blocks = self.encoder, list(self.deepstack_blocks)
        return encoder.unsupported_features(device) | {
            f"vision_config's rope_type {short_repr(self.rope_type)}": self.rope_type != "axial",
            f"a temporal_patch_size of {encoder.patch.frames}": encoder.patch.frames != 2,
            f"deepstack_visual_indexes {short_repr(blocks)}, which do not ascend within the "
            f"depth of {encoder.depth},": blocks
            != sorted({b for b in blocks if b < encoder.depth}),
            "on a GPU, a deep-stack merger that is wider than 8,192": (
                device == "cuda" and bool(blocks) and encoder.merged_width > 8192
            ),
        }

    def weight_shapes(self) -> Shapes:
        width, merged, patch = self.encoder.width, self.encoder.merged_width, self.encoder.patch
        shapes = self.encoder.weight_shapes(_VISION)
        kernel = (3, patch.frames, patch.side, patch.side)
        shapes |= weight_and_bias_shapes(f"{_VISION}.patch_embed.proj", width, *kernel)
        shapes[f"{_VISION}.pos_embed.weight"] = (self.position_embeddings, width)
        for name in self.mergers:
            shapes |= weight_and_bias_shapes(f"{_VISION}.{name}.linear_fc1", merged, merged)
            shapes |= weight_and_bias_shapes(f"{_VISION}.{name}.linear_fc2", self.hidden, merged)
        for name in self.mergers[1:]:
            shapes |= weight_and_bias_shapes(f"{_VISION}.{name}.norm", merged)
        return shapes


def describe(
    settings: dict[str, Any], image_config: dict[str, Any], hidden: int, has_deepstack: bool
) -> Qwen3VLTowerSpec:
    """`hidden` is the decoder's hidden size."""
    source = "config.json's vision_config"
    vision = _VisionConfig.parse(_Config.parse(settings, "config.json").vision_config, source)
    rope, blocks = VisionRope.parse(vision.rope_parameters, source), vision.deepstack_visual_indexes
    if vision.out_hidden_size != hidden:
        raise TandemError(
            f"{source}: out_hidden_size is {vision.out_hidden_size:,}, but the decoder's "
            f"hidden_size is {hidden:,}; they must be equal"
        )
    if blocks and not has_deepstack:
        raise TandemError(f"{source}: deepstack_visual_indexes is not supported in this family")
    if blocks is None:
        blocks = (8, 16, 24) if has_deepstack else ()
    normalization = Normalization(0.5, 0.5).with_settings(image_config)
    encoder = EncoderSpec(
        _NAMES,
        PatchSpec(
            vision.patch_size, vision.spatial_merge_size, normalization, vision.temporal_patch_size
        ),
        channels=vision.in_channels,
        depth=vision.depth,
        width=vision.hidden_size,
        heads=vision.num_heads,
        intermediate_size=vision.intermediate_size,
        activation=vision.hidden_act,
        eps=_EPS,
        mlp_names=("mlp.linear_fc1", "mlp.linear_fc2"),
    )
    return Qwen3VLTowerSpec(
        encoder, rope.kind, rope.rope_theta, vision.num_position_embeddings, blocks, hidden
    )


class Qwen3VLTower(VisionTower):
    def __init__(self, loader: LayerLoader, spec: Qwen3VLTowerSpec, max_patches: int) -> None:
        device, patch = loader.device, spec.encoder.patch
        tokens, merged = max_patches // spec.patches_per_token, spec.encoder.merged_width
        vision = TowerLoader(loader.scoped(_VISION), max_patches)
        self._kernels, self._spec, self.features = device.kernels, spec, len(spec.mergers)
        self._patches = PatchBuffers(device, patch, max_patches, max_patches * patch.num_values)
        self._embedding = vision.patch_embedding("patch_embed.proj", patch, device.activations)
        self._positions = PositionEmbedding(
            device, vision.weight("pos_embed.weight"), 4, max_patches
        )
        self._encoder = encoder = VisionEncoder(vision, spec.encoder)
        self._frequencies = rope_frequencies(device, spec.encoder.head_size, spec.theta)

        mergers = [TowerLoader(vision.base.scoped(name), tokens) for name in spec.mergers]
        self._mlps = [(each.linear("linear_fc1"), each.linear("linear_fc2")) for each in mergers]
        self._deepstack_norms = [each.norm("norm", _EPS) for each in mergers[1:]]
        # The encoder's buffers again, with a row for each token.
        residual = encoder.residual.data_ptr()
        self._residual = device.kernels.tensor_at(residual, (tokens, merged), "float32")
        self._hidden = encoder.view(encoder.hidden, tokens, merged)
        self._delta = encoder.view(encoder.delta, tokens, merged)
        self._out = device.zeros([tokens, self.features * spec.hidden], device.activations)
        if spec.deepstack_blocks:  # each feature is made whole, and then spread over the rows
            self._feature = device.zeros([tokens, spec.hidden], device.activations)
            self._out_parts = encoder.view(self._out, tokens * self.features, spec.hidden)
            token, part = divmod(np.arange(tokens * self.features, dtype=np.int32), self.features)
            self._sources = [
                device.put(np.where(part == i, token, -1)) for i in range(self.features)
            ]

    @property
    def layers_run(self) -> int:
        return self._encoder.layers_run

    def __call__(self, pictures: Sequence[Picture]) -> Tensor:
        encoder, patches, spec = self._encoder, self._patches, self._spec
        tokens, side = sum(p.tokens for p in pictures), math.isqrt(spec.position_embeddings)
        patches.patchify(pictures, encoder.pixels)
        taps = [_bilinear_taps(picture, spec.encoder.patch.merge, side) for picture in pictures]
        self._positions(taps, encoder.residual)
        self._embedding(encoder.pixels, encoder.delta, patches.count)
        after_blocks = {
            block: partial(self._merge_deepstack, layer, tokens)
            for layer, block in enumerate(spec.deepstack_blocks)
        }
        encoder(patches, encoder.delta, self._frequencies, after_blocks)
        self._merge(0, tokens)
        return self._out

    def _merge_deepstack(self, layer: int, tokens: int) -> None:
        """Unlike the last merger, these norm a token's patches together."""
        self._deepstack_norms[layer](self._residual, self._delta, self._hidden, tokens)
        self._merge(1 + layer, tokens)

    def _merge(self, feature: int, tokens: int) -> None:
        up, down = self._mlps[feature]
        up(self._hidden, self._delta, tokens)
        self._kernels.activate(self._delta, "gelu", tokens)
        if self.features == 1:
            down(self._delta, self._out, tokens)
            return
        down(self._delta, self._feature, tokens)
        parts = tokens * self.features
        self._kernels.gather(self._sources[feature], self._feature, self._out_parts, parts)


def _bilinear_taps(picture: Picture, merge: int, side: int) -> Taps:
    """The four points around each patch, of a grid whose corners lie on the corner patches."""
    row, column = in_token_order(picture.rows, picture.columns, merge)
    rows, row_weights = _linear_taps(row, picture.rows * merge, side)
    columns, column_weights = _linear_taps(column, picture.columns * merge, side)
    indices = rows[:, :, None] * side + columns[:, None]
    weights = row_weights[:, :, None] * column_weights[:, None]
    return indices.reshape(-1, 4), weights.reshape(-1, 4)


def _linear_taps(index: NDArray[np.int32], length: int, side: int) -> Taps:
    before, rest = np.divmod(index * (side - 1), steps := max(length - 1, 1))
    points = np.stack([before, np.minimum(before + 1, side - 1)], axis=1)
    weights = np.stack([steps - rest, rest], axis=1) / steps
    return points.astype(np.int32), weights.astype(np.float32)
