"""The interface through which processors read a video, without importing PyAV."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from PIL.Image import Image

MAX_SAMPLED_FRAMES = 768


class VideoSource(Protocol):
    count: int  # of frames
    fps: float
    width: int  # as stored: upright frames may have the two the other way round
    height: int

    def frames(self, indices: Sequence[int]) -> Iterator[Image]:
        """A frame for each of the ascending indices: upright, in RGB, and free to be modified."""
