"""Qwen3-VL and Qwen3.5: an image keeps its aspect ratio. A video becomes pairs of frames, each of
which stands in the prompt like an image, after its time in words."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL.Image import Resampling
from pydantic import PositiveFloat, PositiveInt

from tandem.core.model_config import ModelFile
from tandem.core.model_files import ModelFiles
from tandem.core.pictures import MAX_PATCHES, Size
from tandem.media.attachment import MediaLayout, Modality
from tandem.media.formats.images import ImageFile
from tandem.media.formats.video_source import MAX_SAMPLED_FRAMES, VideoSource
from tandem.media.processors.base import ProcessorKwargs
from tandem.media.processors.budgets import (
    Area,
    AreaBudget,
    Bounds,
    Frames,
    Pixels,
    Rate,
    fit_area,
    refuse_rate_and_count,
    require_room,
    resolve_bounds,
)
from tandem.media.processors.resizing import image_pictures, video_pictures
from tandem.media.processors.saved_settings import read_image_settings, read_video_settings

_IMAGE, _VIDEO = "<|image_pad|>", "<|video_pad|>"
_PAIR = f"<|vision_start|>{_VIDEO}<|vision_end|>"
# The published models' bounds. A video's are for all its frames together.
_IMAGE_PIXELS, _VIDEO_PIXELS = Bounds(65_536, 16_777_216), Bounds(4096, 25_165_824)


class _Vision(ModelFile):
    patch_size: PositiveInt = 16
    spatial_merge_size: PositiveInt = 2


class _Config(ModelFile):
    vision_config: _Vision = _Vision()


class _SavedImage(ModelFile):
    size: Area = Area()
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    resample: Resampling = Resampling.BICUBIC


class _SavedVideo(ModelFile):
    size: Area = Area()
    resample: Resampling = Resampling.BICUBIC
    fps: PositiveFloat = 2
    num_frames: Frames | None = None
    min_frames: PositiveInt = 4
    max_frames: PositiveInt = 768
    cap_pixels_per_frame: bool = False
    max_video_tokens: PositiveInt = 768


class _Kwargs(ProcessorKwargs):
    min_pixels: Pixels | None = None  # as in transformers, these two are for images only
    max_pixels: Pixels | None = None
    size: AreaBudget | None = None
    fps: Rate | None = None
    num_frames: Frames | None = None
    min_frames: Frames | None = None
    max_frames: Frames | None = None
    cap_pixels_per_frame: bool | None = None


@dataclass(frozen=True)
class Qwen3VLSettings:
    image_pixels: Bounds
    video_pixels: Bounds  # of all the sampled frames
    frames: Bounds
    fps: float
    num_frames: int | None
    caps_frames: bool  # at max_video_tokens for a pair


class Qwen3VLProcessor:
    placeholders: Mapping[Modality, str] = {"image": _IMAGE, "video": _VIDEO}
    # Each pair of frames brings its own markers, so those around the whole video go.
    template_placeholders: Mapping[str, Modality] = {
        _IMAGE: "image",
        _PAIR: "video",
        _VIDEO: "video",
    }

    def __init__(self, files: ModelFiles) -> None:
        folder = files.folder
        vision = _Config.parse(files.config, folder / "config.json").vision_config
        self._patch, merge = vision.patch_size, vision.spatial_merge_size
        self._unit, self._limit = self._patch * merge, MAX_PATCHES * self._patch**2
        required = {"patch_size": self._patch, "merge_size": merge, "temporal_patch_size": 2}
        self._image = read_image_settings(_SavedImage, folder, required)
        self._video = read_video_settings(_SavedVideo, folder, required)

    def settings(self, mm_kwargs: Mapping[str, Any]) -> Qwen3VLSettings:
        kwargs, image, video = _Kwargs.parse(mm_kwargs), self._image, self._video
        refuse_rate_and_count(kwargs.fps, kwargs.num_frames)
        size = kwargs.size or AreaBudget()
        lower, upper = size.shortest_edge, size.longest_edge
        for_images = (kwargs.min_pixels or lower, kwargs.max_pixels or upper)
        image_pixels = _saved_bounds(image.size, _IMAGE_PIXELS, image.min_pixels, image.max_pixels)
        video_pixels = _saved_bounds(video.size, _VIDEO_PIXELS)
        frames, caps = Bounds(video.min_frames, video.max_frames), kwargs.cap_pixels_per_frame
        return Qwen3VLSettings(
            resolve_bounds("pixels", image_pixels, *for_images, self._limit),
            resolve_bounds("pixels", video_pixels, lower, upper, self._limit * MAX_SAMPLED_FRAMES),
            resolve_bounds(
                "frames", frames, kwargs.min_frames, kwargs.max_frames, MAX_SAMPLED_FRAMES
            ),
            kwargs.fps or video.fps,
            kwargs.num_frames or (None if kwargs.fps else video.num_frames),
            video.cap_pixels_per_frame if caps is None else caps,
        )

    def image_layout(self, image: ImageFile, settings: Qwen3VLSettings) -> MediaLayout:
        edges = fit_area(image.height, image.width, self._unit, settings.image_pixels)
        size = require_room(Size(1, *edges), self._patch)
        decode = partial(image_pictures, image, size, self._unit, self._image.resample)
        return MediaLayout(_IMAGE, (self._count_tokens(size),), 3 * math.prod(size), size, decode)

    def video_layout(self, video: VideoSource, settings: Qwen3VLSettings) -> MediaLayout:
        indices = _sample_frames(video, settings)
        size = self._pair_size(video, len(indices), settings)
        indices += indices[-1:] * (len(indices) % 2)
        seconds = [index / video.fps for index in indices]
        middles = [(a + b) / 2 for a, b in zip(seconds[::2], seconds[1::2], strict=True)]
        return MediaLayout(
            "".join(f"<{middle:.1f} seconds>{_PAIR}" for middle in middles),
            (self._count_tokens(size),) * len(middles),
            len(middles) * 3 * math.prod(size),
            (size, *indices),
            partial(video_pictures, video, indices, size, self._unit, self._video.resample),
        )

    def _pair_size(self, video: VideoSource, count: int, settings: Qwen3VLSettings) -> Size:
        (lower, upper), height, width = settings.video_pixels, video.height, video.width
        if settings.caps_frames:
            cap = min(self._video.max_video_tokens * self._unit**2, upper // count)
            upper = max(cap, int(lower * 1.05)) * count
        if min(height, width) < self._unit:
            scale = self._unit / min(height, width)
            height, width = int(height * scale), int(width * scale)
        frames = count + count % 2
        pixels = Bounds(lower, min(upper, frames * self._limit // 2))
        return require_room(
            Size(2, *fit_area(height, width, self._unit, pixels, frames)), self._patch
        )

    def _count_tokens(self, size: Size) -> int:
        return size.height * size.width // self._unit**2


def _saved_bounds(
    size: Area, published: Bounds, lower: int | None = None, upper: int | None = None
) -> Bounds:
    return Bounds(
        lower or size.shortest_edge or published.min, upper or size.longest_edge or published.max
    )


def _sample_frames(video: VideoSource, settings: Qwen3VLSettings) -> list[int]:
    """Evenly spaced, from the first to the last."""
    wanted = max(int(video.count / video.fps * settings.fps), settings.frames.min)
    count = settings.num_frames or min(wanted, settings.frames.max, video.count)
    return [round(position) for position in np.linspace(0, video.count - 1, count)]
