"""ERNIE-4.5-VL's budgets of pixels and frames: the model's own, and a request's changes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from PIL.Image import Resampling
from pydantic import Field, PositiveFloat, PositiveInt

from tandem.core.errors import RequestError
from tandem.core.files import read_json
from tandem.core.model_config import ModelFile, image_settings
from tandem.core.pictures import MAX_PATCHES
from tandem.media.formats.video_source import MAX_SAMPLED_FRAMES
from tandem.media.processors.base import FIELD, Budget

_TOKEN = 28 * 28  # pixels, in the published models

Pixels = Annotated[int, Field(ge=1, le=1 << 30)]
Frames = Annotated[int, Field(ge=1, le=MAX_SAMPLED_FRAMES)]
Rate = Annotated[float, Field(gt=0, le=1000)]


class Span(NamedTuple):
    least: int
    most: int


@dataclass(frozen=True)
class Budgets:
    image_pixels: Span
    video_pixels: Span  # of one frame
    frames: Span
    fps: float | None  # None takes every frame, if they are not too many
    num_frames: int | None


class _Area(ModelFile):
    shortest_edge: PositiveInt | None = None  # transformers' names for the least and most pixels
    longest_edge: PositiveInt | None = None


class ImageFile(ModelFile):
    size: _Area = _Area()
    min_pixels: PositiveInt = 4 * _TOKEN
    max_pixels: PositiveInt = 6177 * _TOKEN
    resample: Resampling = Resampling.BICUBIC

    @property
    def pixels(self) -> Span:
        size = self.size
        return Span(size.shortest_edge or self.min_pixels, size.longest_edge or self.max_pixels)


class VideoFile(ImageFile):
    min_pixels: PositiveInt = 299 * _TOKEN
    max_pixels: PositiveInt = 1196 * _TOKEN
    min_frames: Frames = 16
    max_frames: Frames = 180
    fps: PositiveFloat | None = None
    num_frames: Frames | None = None
    draw_on_frames: bool = True
    font: str = "Roboto-Regular.ttf"


class _AreaBudget(Budget):
    shortest_edge: Pixels | None = None
    longest_edge: Pixels | None = None


class _Budget(Budget):
    """Under the names of transformers, vLLM and FastDeploy."""

    min_pixels: Pixels | None = None
    max_pixels: Pixels | None = None
    size: _AreaBudget | None = None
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


def read_files(folder: Path) -> tuple[ImageFile, VideoFile]:
    """Baidu's folders have no settings for video: its processor takes two frames a second."""
    video = read_json(folder / "processor_config.json").get("video_processor")
    if not isinstance(video, dict):
        video = read_json(folder / "video_preprocessor_config.json") or {"fps": 2}
    return (
        ImageFile.parse(image_settings(folder), f"the image settings in {folder}"),
        VideoFile.parse(video, f"the video settings in {folder}"),
    )


def budgets(image: ImageFile, video: VideoFile, given: Mapping[str, Any], patch: int) -> Budgets:
    asked = _Budget.parse(given)
    size, room = asked.size or _AreaBudget(), MAX_PATCHES * patch**2
    least, most = asked.min_pixels or size.shortest_edge, asked.max_pixels or size.longest_edge
    for_images = (asked.image_min_pixels or least, asked.image_max_pixels or most)
    for_videos = (asked.video_min_pixels or least, asked.video_max_pixels or most)
    if (pixels := max(value or 0 for value in (*for_images, *for_videos))) > room:
        raise RequestError(FIELD, f"{FIELD} asks for {pixels:,} pixels, and the limit is {room:,}")
    frames = (
        asked.video_min_frames or asked.min_frames,
        asked.video_max_frames or asked.max_frames,
    )
    fps, count = asked.video_fps or asked.fps, asked.video_target_frames or asked.num_frames
    if fps and count:
        raise RequestError(FIELD, f"{FIELD} may set fps or num_frames, but not both")
    if count and not (frames[0] or count) <= count <= (frames[1] or count):
        raise RequestError(FIELD, f"{FIELD} has num_frames outside its min_frames and max_frames")
    return Budgets(
        _span("pixels", image.pixels, *for_images, room),
        _span("pixels", video.pixels, *for_videos, room // 2),  # a picture has two frames
        _span("frames", Span(video.min_frames, video.max_frames), *frames, MAX_SAMPLED_FRAMES),
        fps or video.fps,
        count or (None if fps else video.num_frames),
    )


def _span(unit: str, own: Span, least: int | None, most: int | None, room: int) -> Span:
    """A bound that the request gives moves the model's other bound out of its way."""
    if least and most and least > most:
        raise RequestError(
            FIELD, f"{FIELD} has min_{unit} of {least:,}, which is above max_{unit} of {most:,}"
        )
    most = min(most or max(own.most, least or 0), room)
    return Span(min(least or own.least, most), most)
