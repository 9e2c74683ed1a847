"""What a processor knows of a video."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from PIL.Image import Image

MAX_SAMPLED_FRAMES = 768


class Clip(Protocol):
    count: int  # of frames
    fps: float
    width: int  # as stored: upright frames may have the two the other way round
    height: int

    def frames(self, indices: Sequence[int]) -> Iterator[Image]:
        """One for each of the rising indices: upright, in RGB, and the caller's to draw on."""
