"""From pictures' bytes to rows of normalized patches.

The patches that make up one token follow each other. So where a tower merges them, it only has to
see the same memory as wider rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat

from tandem.core.model_config import ModelFile
from tandem.core.pictures import Picture
from tandem.ops.device import Device
from tandem.ops.tensor import Tensor

RGB = tuple[float, float, float]


class _ImageSettings(ModelFile):
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: RGB | float | None = None
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | PositiveFloat | None = None


@dataclass(frozen=True)
class Normalization:
    """A channel's level, from 0 to 255, becomes (level * scale - mean) / deviation."""

    mean: RGB | float
    deviation: RGB | float
    scale: float = 1 / 255

    def with_settings(self, image_config: dict[str, Any]) -> Self:
        given = _ImageSettings.parse(image_config, "preprocessor_config.json")
        scale = given.rescale_factor if given.do_rescale else 1.0
        if not given.do_normalize:
            return type(self)(0.0, 1.0, scale)
        mean = self.mean if given.image_mean is None else given.image_mean
        return type(self)(mean, given.image_std or self.deviation, scale)

    def then(self, mean: float, deviation: float) -> Self:
        """This normalization, followed by another."""
        first_mean, first_deviation = np.full(3, self.mean), np.full(3, self.deviation)
        means, deviations = first_mean + mean * first_deviation, deviation * first_deviation
        return type(self)(tuple(means.tolist()), tuple(deviations.tolist()), self.scale)

    def palette(self) -> NDArray[np.float32]:
        """[3, 256]: the normalized value of each level of each channel."""
        levels = np.arange(256)[:, None] * np.full(3, self.scale)
        return ((levels - self.mean) / self.deviation).T.astype(np.float32)


@dataclass(frozen=True)
class PatchSpec:
    """How a picture is divided into patches and normalized."""

    side: int  # of a patch, in pixels
    merge: int  # a token's side, in patches
    normalization: Normalization
    frames: int = 1  # that one patch spans; an image stands for all of them

    @property
    def num_values(self) -> int:
        """In one frame."""
        return 3 * self.side**2

    @property
    def padded_values(self) -> int:
        """A GPU's matmul reads eight at a time."""
        return -(-self.num_values // 8) * 8

    @property
    def inputs(self) -> int:
        """Of the patch embedding: each frame's padded values in turn."""
        return self.frames * self.padded_values


class PatchBuffers:
    """The pictures that a tower is working on."""

    def __init__(self, device: Device, patch: PatchSpec, max_patches: int, max_bytes: int) -> None:
        self._device, self._patch, self._max_patches = device, patch, max_patches
        self._pixels = device.zeros([max_bytes], "uint8")
        self._palette = device.zeros([3, 256], "float32")
        device.write(self._palette, patch.normalization.palette())
        self.places = device.zeros([max_patches, 4], "int32")  # see VisionKernels
        self._cuts = self.places  # the same, but for each frame of each patch
        if patch.frames > 1:
            self._cuts = device.zeros([patch.frames * max_patches, 4], "int32")
        self.starts = device.zeros([max_patches + 1], "int32")  # each frame's first patch
        self.count = self.frames = 0

    def patchify(self, pictures: Sequence[Picture], out: Tensor) -> None:
        """Fills out, which is [patches, inputs]."""
        patch, device = self._patch, self._device
        sizes = [
            picture.tokens * patch.merge**2
            for picture in pictures
            for _ in range(0, picture.size.frames, patch.frames)
        ]
        if not 0 < sum(sizes) <= self._max_patches:
            raise ValueError(
                f"{sum(sizes)} patches, for a tower that takes 1 to {self._max_patches}"
            )
        places, offset = [], 0
        for picture in pictures:
            places.append(self._locate_patches(picture, offset))
            device.write(self._pixels, np.frombuffer(picture.pixels, np.uint8), offset)
            offset += len(picture.pixels)
        self.count, self.frames = sum(sizes), len(sizes)
        cuts = np.concatenate(places)
        device.write(self.places, cuts[:: patch.frames])
        if patch.frames > 1:
            device.write(self._cuts, cuts)
            out = device.kernels.view(out.data_ptr(), (len(cuts), patch.padded_values))
        device.write(self.starts, np.cumsum([0, *sizes], dtype=np.int32))
        device.kernels.patchify(self._pixels, self._cuts, self._palette, patch.side, out, len(cuts))

    def _locate_patches(self, picture: Picture, offset: int) -> NDArray[np.int32]:
        (frames, height, width), side = picture.size, self._patch.side
        grid = tuple(length // (side * self._patch.merge) for length in (height, width))
        if len(picture.pixels) != 3 * frames * height * width or not picture.tokens:
            raise ValueError(f"{len(picture.pixels)} bytes are not a picture of {picture.size}")
        if grid != (picture.rows, picture.columns):
            raise ValueError(f"{picture.size} does not give {picture.rows} x {picture.columns}")
        row, column = in_token_order(picture.rows, picture.columns, self._patch.merge)
        places = np.empty((frames, len(row), 4), np.int32)
        pixel_rows = np.arange(frames)[:, None] * height + row * side
        places[..., 0] = offset + 3 * (pixel_rows * width + column * side)
        places[..., 1], places[..., 2], places[..., 3] = 3 * width, row, column
        if (spanned := self._patch.frames) > 1:
            if frames not in (1, spanned):
                raise ValueError(f"a picture has 1 frame or {spanned}, not {frames}")
            places = places.repeat(spanned // frames, axis=0).swapaxes(0, 1)
        return places.reshape(-1, 4)


def in_token_order(rows: int, columns: int, merge: int) -> NDArray[np.int32]:
    """[2, patches]: the row and column of each patch of a frame with so many tokens."""
    indices = np.indices((rows, columns, merge, merge), np.int32).reshape(4, -1)
    return indices[:2] * merge + indices[2:]
