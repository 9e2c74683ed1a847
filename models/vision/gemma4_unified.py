"""Gemma 4's unified models have no vision transformer. A token's pixels are projected, and given
their position, with a norm before and after each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from tandem.core.config import DeviceName
from tandem.core.errors import TandemError
from tandem.core.model_config import ModelFile
from tandem.core.pictures import GEMMA4_TOKEN_BUDGETS, Picture
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.specs.shapes import Shapes, prefix_shapes
from tandem.models.specs.tower import TowerSpec
from tandem.models.vision.layers import LayerNorm, TowerLoader, weight_and_bias_shapes
from tandem.models.vision.patches import Normalization, PatchBuffers, PatchSpec, in_token_order
from tandem.models.vision.positions import PositionEmbedding, Taps
from tandem.models.vision.tower import VisionTower
from tandem.ops.tensor import Tensor

_VISION, _PROJECTION = "model.vision_embedder", "model.embed_vision.embedding_projection"
_PIXEL_NORM, _DENSE, _POSITIONS = "patch_ln1", "patch_dense", "pos_embedding"
_NORMS = ("patch_ln2", "pos_norm")  # before and after the position is added
_LAYER_NORM_EPS = 1e-5
# The published names, by those that transformers has in memory.
RENAMES = {
    f"model.embed_vision.{n}": f"{_VISION}.{n}" for n in (_PIXEL_NORM, _DENSE, _POSITIONS, *_NORMS)
}
RENAMES["model.embed_vision.multimodal_embedder.embedding_projection"] = _PROJECTION


class _VisionConfig(ModelFile):
    patch_size: PositiveInt = 16
    pooling_kernel_size: PositiveInt = 3
    mm_embed_dim: PositiveInt = 3840
    mm_posemb_size: PositiveInt = 1120
    output_proj_dims: PositiveInt = 3840
    rms_norm_eps: PositiveFloat = 1e-6


class _Config(ModelFile):
    vision_config: _VisionConfig | None = None


@dataclass(frozen=True)
class UnifiedTowerSpec(TowerSpec):
    patch: PatchSpec  # a whole token's pixels
    width: int
    eps: float  # of the last norm
    positions: int  # the rows, and the columns, that have an embedding
    hidden: int  # the decoder's
    bidirectional: bool

    @property
    def patch_size(self) -> int:
        return self.patch.side

    @property
    def patches_per_token(self) -> int:
        return 1

    @property
    def max_picture_patches(self) -> int:
        return max(GEMMA4_TOKEN_BUDGETS)

    @property
    def is_bidirectional(self) -> bool:
        return self.bidirectional

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        side = self.patch.side
        return {
            f"a token of {side} x {side} pixels, which is no multiple of 4,": side % 4 != 0,
            "on a GPU, an mm_embed_dim that is no multiple of 8": (
                device == "cuda" and self.width % 8 != 0
            ),
            "on a GPU, an mm_embed_dim or a token's pixel values above 8,192": (
                device == "cuda" and max(self.width, self.patch.num_values) > 8192
            ),
        }

    def weight_shapes(self) -> Shapes:
        shapes = weight_and_bias_shapes(_PIXEL_NORM, self.patch.num_values)
        shapes |= weight_and_bias_shapes(_DENSE, self.width, self.patch.num_values)
        for name in _NORMS:
            shapes |= weight_and_bias_shapes(name, self.width)
        shapes[_POSITIONS] = (self.positions, 2, self.width)
        return prefix_shapes(_VISION, shapes) | {f"{_PROJECTION}.weight": (self.hidden, self.width)}


def describe(
    settings: dict[str, Any], image_config: dict[str, Any], hidden: int, bidirectional: bool
) -> UnifiedTowerSpec | None:
    """None if the model has no vision_config."""
    if (vision := _Config.parse(settings, "config.json").vision_config) is None:
        return None
    if vision.output_proj_dims != vision.mm_embed_dim:
        raise TandemError("config.json's vision_config: output_proj_dims must equal mm_embed_dim")
    normalization = Normalization(0.0, 1.0).with_settings({"do_normalize": False} | image_config)
    patch = PatchSpec(vision.patch_size * vision.pooling_kernel_size, 1, normalization)
    width, positions = vision.mm_embed_dim, vision.mm_posemb_size
    return UnifiedTowerSpec(patch, width, vision.rms_norm_eps, positions, hidden, bidirectional)


class UnifiedTower(VisionTower):
    def __init__(self, loader: LayerLoader, spec: UnifiedTowerSpec, max_patches: int) -> None:
        device, patch, rows = loader.device, spec.patch, max_patches
        vision = TowerLoader(loader.scoped(_VISION), rows)
        self._kernels, self._spec, self._layers_run = device.kernels, spec, 0
        self._patches = PatchBuffers(device, patch, rows, rows * patch.num_values)
        self._pixel_norm = _pixel_norm(vision.base)
        self._dense = vision.patch_embedding(_DENSE, patch, device.activations, colors_last=True)
        self._norms = [vision.norm(name, _LAYER_NORM_EPS) for name in _NORMS]
        table = vision.table(_POSITIONS, 2 * spec.positions, spec.width)
        self._positions = PositionEmbedding(device, table, 2, rows)
        self._ones = vision.ones(spec.width)
        self._projection = TowerLoader(loader, rows).linear(_PROJECTION)
        self._pixels, self._normed_pixels, self._delta, self._hidden, self._out = (
            device.zeros([rows, width], device.activations)
            for width in (patch.inputs, patch.inputs, spec.width, spec.width, spec.hidden)
        )
        self._residual = device.zeros([rows, spec.width], "float32")

    @property
    def layers_run(self) -> int:
        return self._layers_run

    def __call__(self, pictures: Sequence[Picture]) -> Tensor:
        delta, hidden, (before, after) = self._delta, self._hidden, self._norms
        self._patches.patchify(pictures, self._pixels)
        rows = self._patches.count
        self._positions([*map(self._taps, pictures)], self._residual)
        self._pixel_norm(None, self._pixels, self._normed_pixels, rows)
        self._dense(self._normed_pixels, delta, rows)
        before(None, delta, hidden, rows)
        after(self._residual, hidden, delta, rows)
        self._kernels.norm_in_place(delta, self._ones, self._spec.eps, rows)
        self._projection(delta, self._out, rows)
        self._layers_run += 1
        return self._out

    def _taps(self, picture: Picture) -> Taps:
        """A token adds the first embedding of its column and the second of its row."""
        if picture.size.frames != 1 or max(picture.rows, picture.columns) > self._spec.positions:
            raise ValueError(f"{picture.size} is not one frame, or has a side with no position")
        row, column = in_token_order(picture.rows, picture.columns, 1)
        return np.stack([2 * column, 2 * row + 1], axis=1), np.ones((len(row), 2), np.float32)


def _pixel_norm(loader: LayerLoader) -> LayerNorm:
    """Its weights are stored pixel by pixel, and `patchify` gives color by color."""

    def load(name: str) -> Tensor:
        return loader.vector(
            loader.shape(name)[0],
            "bfloat16",
            lambda: loader.read_float32(name).reshape([-1, 3]).T.reshape([-1]),
        )

    weight, bias = load(f"{_PIXEL_NORM}.weight"), load(f"{_PIXEL_NORM}.bias")
    return LayerNorm(loader.device.kernels, weight, bias, _LAYER_NORM_EPS)
