"""ERNIE-4.5-VL: an image keeps its aspect ratio, and a video becomes timestamped frame pairs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageDraw, ImageFont
from PIL.Image import Image
from pydantic import PositiveInt

from tandem.core.errors import TandemError
from tandem.core.model_config import ModelFile
from tandem.core.model_files import ModelFiles
from tandem.core.pictures import Picture, Size
from tandem.media.attachment import MediaError, MediaLayout, Modality
from tandem.media.formats.images import ImageFile
from tandem.media.formats.video_source import VideoSource
from tandem.media.processors.budgets import Bounds, fit_area, require_room
from tandem.media.processors.ernie4_5_vl_settings import (
    ErnieSettings,
    read_settings,
    resolve_settings,
)
from tandem.media.processors.resizing import image_pictures, video_pictures

_IMAGE, _VIDEO = "<|IMAGE_PLACEHOLDER|>", "<|VIDEO_PLACEHOLDER|>"


class _Vision(ModelFile):
    patch_size: PositiveInt = 14
    spatial_merge_size: PositiveInt = 2


class _Config(ModelFile):
    vision_config: _Vision = _Vision()


class ErnieVLProcessor:
    template_placeholders: Mapping[str, Modality] = {
        _IMAGE: "image",
        _VIDEO: "video",
        "<|image@placeholder|>": "image",  # Baidu's templates write these; they are not tokens
        "<|video@placeholder|>": "video",
    }

    def __init__(self, files: ModelFiles, has_token: Callable[[str], bool]) -> None:
        folder = files.folder
        vision = _Config.parse(files.config, folder / "config.json").vision_config
        self._patch, self._unit = vision.patch_size, vision.patch_size * vision.spatial_merge_size
        self._image_settings, self._video_settings = read_settings(folder)
        self._font = _find_font(folder / Path(self._video_settings.font).name)
        self.placeholders: Mapping[Modality, str] = {
            "image": _IMAGE,
            "video": _VIDEO if has_token(_VIDEO) else _IMAGE,  # Baidu's tokenizer has only one
        }

    def settings(self, mm_kwargs: Mapping[str, Any]) -> ErnieSettings:
        return resolve_settings(self._image_settings, self._video_settings, mm_kwargs, self._patch)

    def image_layout(self, image_file: ImageFile, settings: ErnieSettings) -> MediaLayout:
        size = self._smart_resize(1, image_file.height, image_file.width, settings.image_pixels)
        decode = partial(
            image_pictures, image_file, size, self._unit, self._image_settings.resample
        )
        return MediaLayout(_IMAGE, (self._count_tokens(size),), 3 * math.prod(size), size, decode)

    def video_layout(self, video: VideoSource, settings: ErnieSettings) -> MediaLayout:
        size = self._smart_resize(2, video.height, video.width, settings.video_pixels)
        indices = sample_frame_indices(video.count, video.fps, settings)
        indices += indices[-1:] * (len(indices) % 2)
        pairs, decode = len(indices) // 2, partial(self._decode_pairs, video, indices, size)
        run_lengths, pixel_bytes = (pairs * self._count_tokens(size),), pairs * 3 * math.prod(size)
        return MediaLayout(
            self.placeholders["video"], run_lengths, pixel_bytes, (size, *indices), decode
        )

    def _decode_pairs(
        self, video: VideoSource, indices: Sequence[int], size: Size
    ) -> Iterator[Picture]:
        saved = self._video_settings
        draw = self._draw_timestamp if saved.draw_on_frames else None
        pairs = video_pictures(video, indices, size, self._unit, saved.resample, draw)
        return (replace(pair, time=time) for time, pair in enumerate(pairs))

    def _draw_timestamp(self, frame: Image, seconds: float) -> None:
        """The model reads the time off the frame: black on a white outline, at the top left."""
        if not (height := int(min(frame.size) * 0.1)):
            return
        minutes, seconds = divmod(seconds, 60)
        text = f"time: {int(minutes // 60):02}:{int(minutes % 60):02}:{seconds:05.2f}"
        font = ImageFont.truetype(self._font, height) if self._font else None
        outline: dict[str, Any] = {"stroke_width": int(height * 0.1), "stroke_fill": "white"}
        ImageDraw.Draw(frame).text((0, 0), text, "black", font, font_size=height, **outline)

    def _smart_resize(self, frames: int, height: int, width: int, pixels: Bounds) -> Size:
        return require_room(Size(frames, *fit_area(height, width, self._unit, pixels)), self._patch)

    def _count_tokens(self, size: Size) -> int:
        return size.height * size.width // self._unit**2


def sample_frame_indices(total: int, fps: float, settings: ErnieSettings) -> list[int]:
    """Evenly spaced frames, from the first on."""
    count: float | None = settings.num_frames
    if count is None:
        count = total / fps * settings.fps if settings.fps else total
        count = min(max(count, settings.frames.min), settings.frames.max, total)
    elif count > total:
        raise MediaError(f"has {total:,} frames, fewer than the {count:,} of num_frames")
    # In single precision, as in transformers: 6.9999999999 is frame 7.
    positions = np.arange(0, total, total / count).astype(np.float32)
    return [int(position) for position in positions if position < total]


def _find_font(path: Path) -> Path | None:
    """None if the model has no font file, in which case Pillow's default is used."""
    if not path.is_file():
        return None
    try:
        ImageFont.truetype(path)
    except OSError as error:
        raise TandemError(f"{path} is damaged: {error}") from None
    return path
