"""ERNIE-4.5-VL's bounds on pixels and frames: the model's defaults, and a request's overrides."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL.Image import Resampling
from pydantic import PositiveFloat, PositiveInt

from tandem.core.errors import RequestError
from tandem.core.model_config import ModelFile, image_settings
from tandem.core.pictures import MAX_PATCHES
from tandem.media.formats.video_source import MAX_SAMPLED_FRAMES
from tandem.media.processors.base import KWARGS_FIELD, ProcessorKwargs
from tandem.media.processors.budgets import (
    Area,
    AreaBudget,
    Bounds,
    Frames,
    Pixels,
    Rate,
    refuse_rate_and_count,
    resolve_bounds,
)
from tandem.media.processors.saved_settings import video_settings

_PIXELS_PER_TOKEN = 28 * 28  # in the published models


@dataclass(frozen=True)
class ErnieSettings:
    image_pixels: Bounds
    video_pixels: Bounds  # of one frame
    frames: Bounds
    fps: float | None  # None takes every frame, if they are not too many
    num_frames: int | None


class ImageSettings(ModelFile):
    size: Area = Area()
    min_pixels: PositiveInt = 4 * _PIXELS_PER_TOKEN
    max_pixels: PositiveInt = 6177 * _PIXELS_PER_TOKEN
    resample: Resampling = Resampling.BICUBIC

    @property
    def pixels(self) -> Bounds:
        size = self.size
        return Bounds(size.shortest_edge or self.min_pixels, size.longest_edge or self.max_pixels)


class VideoSettings(ImageSettings):
    min_pixels: PositiveInt = 299 * _PIXELS_PER_TOKEN
    max_pixels: PositiveInt = 1196 * _PIXELS_PER_TOKEN
    min_frames: Frames = 16
    max_frames: Frames = 180
    fps: PositiveFloat | None = None
    num_frames: Frames | None = None
    draw_on_frames: bool = True
    font: str = "Roboto-Regular.ttf"


class _Kwargs(ProcessorKwargs):
    """Accepts the names of transformers, vLLM and FastDeploy."""

    min_pixels: Pixels | None = None
    max_pixels: Pixels | None = None
    size: AreaBudget | None = None
    image_min_pixels: Pixels | None = None
    image_max_pixels: Pixels | None = None
    video_min_pixels: Pixels | None = None
    video_max_pixels: Pixels | None = None
    fps: Rate | None = None
    min_frames: Frames | None = None
    max_frames: Frames | None = None
    num_frames: Frames | None = None
    video_fps: Rate | None = None
    video_min_frames: Frames | None = None
    video_max_frames: Frames | None = None
    video_target_frames: Frames | None = None


def read_settings(folder: Path) -> tuple[ImageSettings, VideoSettings]:
    """Baidu's folders have no settings for video: its processor takes two frames a second."""
    video = video_settings(folder) or {"fps": 2}
    return (
        ImageSettings.parse(image_settings(folder), f"the image settings in {folder}"),
        VideoSettings.parse(video, f"the video settings in {folder}"),
    )


def resolve_settings(
    image: ImageSettings, video: VideoSettings, mm_kwargs: Mapping[str, Any], patch: int
) -> ErnieSettings:
    kwargs = _Kwargs.parse(mm_kwargs)
    size, limit = kwargs.size or AreaBudget(), MAX_PATCHES * patch**2
    lower, upper = kwargs.min_pixels or size.shortest_edge, kwargs.max_pixels or size.longest_edge
    for_images = (kwargs.image_min_pixels or lower, kwargs.image_max_pixels or upper)
    for_videos = (kwargs.video_min_pixels or lower, kwargs.video_max_pixels or upper)
    if (pixels := max(value or 0 for value in (*for_images, *for_videos))) > limit:
        raise RequestError(
            KWARGS_FIELD, f"{KWARGS_FIELD} asks for {pixels:,} pixels, and the limit is {limit:,}"
        )
    frames = (
        kwargs.video_min_frames or kwargs.min_frames,
        kwargs.video_max_frames or kwargs.max_frames,
    )
    fps, count = kwargs.video_fps or kwargs.fps, kwargs.video_target_frames or kwargs.num_frames
    refuse_rate_and_count(fps, count)
    if count and not (frames[0] or count) <= count <= (frames[1] or count):
        raise RequestError(
            KWARGS_FIELD, f"{KWARGS_FIELD} has num_frames outside its min_frames and max_frames"
        )
    return ErnieSettings(
        resolve_bounds("pixels", image.pixels, *for_images, limit),
        resolve_bounds("pixels", video.pixels, *for_videos, limit // 2),  # a picture has two frames
        resolve_bounds(
            "frames", Bounds(video.min_frames, video.max_frames), *frames, MAX_SAMPLED_FRAMES
        ),
        fps or video.fps,
        count or (None if fps else video.num_frames),
    )
