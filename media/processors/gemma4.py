"""Gemma 4: an image keeps its aspect ratio and fills a budget of tokens. A video becomes single
frames, each after its time in words."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from PIL.Image import Resampling
from pydantic import AfterValidator, PositiveFloat, PositiveInt

from tandem.core.model_config import ModelFile
from tandem.core.model_files import ModelFiles
from tandem.core.pictures import GEMMA4_TOKEN_BUDGETS, Size
from tandem.media.attachment import MediaError, MediaLayout, Modality
from tandem.media.formats.images import ImageFile
from tandem.media.formats.video_source import MAX_SAMPLED_FRAMES, VideoSource
from tandem.media.processors.base import ProcessorKwargs
from tandem.media.processors.budgets import Frames, Rate, refuse_rate_and_count
from tandem.media.processors.resizing import image_pictures, video_pictures
from tandem.media.processors.saved_settings import read_image_settings, read_video_settings

_IMAGE, _VIDEO, _BEGIN, _END = "<|image|>", "<|video|>", "<|image>", "<image|>"


def _check_budget(tokens: int) -> int:
    if tokens not in GEMMA4_TOKEN_BUDGETS:
        raise ValueError(f"it must be one of {', '.join(map(str, GEMMA4_TOKEN_BUDGETS))}")
    return tokens


_Budget = Annotated[int, AfterValidator(_check_budget)]


class _Vision(ModelFile):
    patch_size: PositiveInt = 16
    pooling_kernel_size: PositiveInt = 3
    position_embedding_size: PositiveInt = 10240  # in patches
    mm_posemb_size: PositiveInt = 1120  # in tokens; a unified model has this in place of that


class _Config(ModelFile):
    vision_config: _Vision = _Vision()


class _SavedImage(ModelFile):
    max_soft_tokens: _Budget = 280
    resample: Resampling = Resampling.BICUBIC


class _SavedVideo(_SavedImage):
    max_soft_tokens: _Budget = 70
    num_frames: Frames = 32
    fps: PositiveFloat | None = None


class _Kwargs(ProcessorKwargs):
    max_soft_tokens: _Budget | None = None
    num_frames: Frames | None = None
    fps: Rate | None = None


@dataclass(frozen=True)
class Gemma4Settings:
    image_tokens: int
    frame_tokens: int
    num_frames: int
    fps: float | None  # if set, it decides the number of frames


class Gemma4Processor:
    template_placeholders: Mapping[str, Modality] = {_IMAGE: "image", _VIDEO: "video"}

    def __init__(self, files: ModelFiles, has_token: Callable[[str], bool]) -> None:
        folder = files.folder
        self._vision = vision = _Config.parse(files.config, folder / "config.json").vision_config
        self._unit = vision.patch_size * vision.pooling_kernel_size
        is_unified = files.config["model_type"] == "gemma4_unified"
        self._positions_key = "mm_posemb_size" if is_unified else "position_embedding_size"
        self._positions_per_token = 1 if is_unified else vision.pooling_kernel_size
        required = vision.model_dump(include={"patch_size", "pooling_kernel_size"})
        self._image = read_image_settings(_SavedImage, folder, required)
        self._video = read_video_settings(_SavedVideo, folder, required)
        self.placeholders: Mapping[Modality, str] = {
            "image": _IMAGE,
            "video": _VIDEO if has_token(_VIDEO) else _IMAGE,  # its embedding is never used
        }

    def settings(self, mm_kwargs: Mapping[str, Any]) -> Gemma4Settings:
        kwargs, video = _Kwargs.parse(mm_kwargs), self._video
        refuse_rate_and_count(kwargs.fps, kwargs.num_frames)
        return Gemma4Settings(
            kwargs.max_soft_tokens or self._image.max_soft_tokens,
            kwargs.max_soft_tokens or video.max_soft_tokens,
            kwargs.num_frames or video.num_frames,
            kwargs.fps or (None if kwargs.num_frames else video.fps),
        )

    def image_layout(self, image: ImageFile, settings: Gemma4Settings) -> MediaLayout:
        size, tokens = self._fill_budget(image.height, image.width, settings.image_tokens)
        decode = partial(image_pictures, image, size, self._unit, self._image.resample)
        return MediaLayout(_BEGIN + _IMAGE + _END, (tokens,), 3 * math.prod(size), size, decode)

    def video_layout(self, video: VideoSource, settings: Gemma4Settings) -> MediaLayout:
        """A video with too few frames gives all that it has."""
        size, tokens = self._fill_budget(video.height, video.width, settings.frame_tokens)
        count = int(video.count / video.fps * settings.fps) if settings.fps else settings.num_frames
        count = min(max(count, 1), video.count, MAX_SAMPLED_FRAMES)
        indices = [number * video.count // count for number in range(count)]
        times = (divmod(int(index / video.fps), 60) for index in indices)
        frame = _BEGIN + self.placeholders["video"] + _END
        return MediaLayout(
            " ".join(f"{minutes:02}:{seconds:02} {frame}" for minutes, seconds in times),
            (tokens,) * count,
            count * 3 * math.prod(size),
            (size, *indices),
            partial(video_pictures, video, indices, size, self._unit, self._video.resample),
        )

    def _fill_budget(self, height: int, width: int, budget: int) -> tuple[Size, int]:
        """The largest size of this shape in whole tokens, and its tokens."""
        unit, positions = self._unit, getattr(self._vision, self._positions_key)
        scale = math.sqrt(budget * unit**2 / (height * width))
        rows, columns = (math.floor(scale * edge / unit) for edge in (height, width))
        if not rows:
            rows, columns = 1, min(width // height, budget)
        elif not columns:
            rows, columns = min(height // width, budget), 1
        if (side := max(rows, columns) * self._positions_per_token) > positions:
            raise MediaError(
                f"would be {side:,} patches long, but the model's {self._positions_key} is "
                f"{positions:,}; lower max_soft_tokens in mm_processor_kwargs"
            )
        return Size(1, rows * unit, columns * unit), rows * columns
