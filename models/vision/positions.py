"""How a tower tells its patches where they are: by learned embeddings, and by 2D RoPE."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat

from tandem.core.model_config import ModelFile
from tandem.ops.device import Device
from tandem.ops.tensor import Tensor

# For each of a picture's patches: some rows of a table, and their weights. [patches, taps] each.
Taps = tuple[NDArray[np.int32], NDArray[np.float32]]


class VisionRope(ModelFile):
    """A vision_config's rope_parameters."""

    rope_type: str = "axial"
    rope_theta: PositiveFloat = 10000.0

    @property
    def kind(self) -> str:
        """Older versions of transformers saved a tower's axial RoPE as its default."""
        return "axial" if self.rope_type == "default" else self.rope_type


def rope_frequencies(device: Device, head_size: int, theta: float) -> Tensor:
    count = head_size // 4
    frequencies = device.zeros([count], "float32")
    device.write(frequencies, (theta ** -(np.arange(count) / count)).astype(np.float32))
    return frequencies


class PositionEmbedding:
    def __init__(self, device: Device, table: Tensor, taps: int, max_patches: int) -> None:
        self._device, self._table = device, table
        self._indices = device.zeros([max_patches, taps], "int32")
        self._weights = device.zeros([max_patches, taps], "float32")

    def __call__(self, pictures: Sequence[Taps], out: Tensor) -> None:
        indices, weights = map(np.concatenate, zip(*pictures, strict=True))
        self._device.write(self._indices, indices)
        self._device.write(self._weights, weights)
        self._device.kernels.embed_positions(
            self._table, self._indices, self._weights, out, len(indices)
        )
