"""ERNIE-4.5-VL: an image keeps its proportions, and a video becomes pairs of stamped frames."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageDraw, ImageFont
from PIL.Image import Image
from pydantic import PositiveInt

from tandem.core.errors import TandemError
from tandem.core.files import read_json
from tandem.core.model_config import ModelFile
from tandem.core.pictures import MAX_PATCHES, Picture, Size
from tandem.media.attachment import Kind, Layout, Unfit
from tandem.media.formats.images import Still
from tandem.media.formats.video_source import Clip
from tandem.media.processors.ernie4_5_vl_settings import Budgets, Span, budgets, read_files

_IMAGE, _VIDEO = "<|IMAGE_PLACEHOLDER|>", "<|VIDEO_PLACEHOLDER|>"
_MOST_OBLONG = 200  # the long edge, in short ones


class _Vision(ModelFile):
    patch_size: PositiveInt = 14
    spatial_merge_size: PositiveInt = 2


class _Config(ModelFile):
    vision_config: _Vision = _Vision()


class ErnieProcessor:
    spellings: Mapping[str, Kind] = {
        _IMAGE: "image",
        _VIDEO: "video",
        "<|image@placeholder|>": "image",  # in Baidu's templates, and no tokens
        "<|video@placeholder|>": "video",
    }

    def __init__(self, folder: Path, has_token: Callable[[str], bool]) -> None:
        path = folder / "config.json"
        vision = _Config.parse(read_json(path), path).vision_config
        self._patch, self._unit = vision.patch_size, vision.patch_size * vision.spatial_merge_size
        self._image, self._video = read_files(folder)
        self._font = _usable_font(folder / Path(self._video.font).name)
        self.placeholders: Mapping[Kind, str] = {
            "image": _IMAGE,
            "video": _VIDEO if has_token(_VIDEO) else _IMAGE,  # Baidu's tokenizer has only one
        }

    def settings(self, budget: Mapping[str, Any]) -> Budgets:
        return budgets(self._image, self._video, budget, self._patch)

    def image(self, still: Still, settings: Budgets) -> Layout:
        size = self._fitted(1, still.height, still.width, settings.image_pixels)

        def render() -> Iterator[Picture]:
            image = still.decode().resize((size.width, size.height), self._image.resample)
            yield self._picture(image.tobytes(), size)

        return Layout(_IMAGE, (self._tokens(size),), 3 * math.prod(size), size, render)

    def video(self, clip: Clip, settings: Budgets) -> Layout:
        size = self._fitted(2, clip.height, clip.width, settings.video_pixels)
        indices = sampled(clip.count, clip.fps, settings)
        indices += indices[-1:] * (len(indices) % 2)
        pairs, render = len(indices) // 2, partial(self._pairs, clip, indices, size)
        runs, pixel_bytes = (pairs * self._tokens(size),), pairs * 3 * math.prod(size)
        return Layout(self.placeholders["video"], runs, pixel_bytes, (size, *indices), render)

    def _pairs(self, clip: Clip, indices: Sequence[int], size: Size) -> Iterator[Picture]:
        pair: list[bytes] = []
        for place, frame in enumerate(clip.frames(indices)):
            if place == 0 and (frame.width > frame.height) != (clip.width > clip.height):
                size = Size(2, size.width, size.height)  # it was filmed on its side
            if self._video.draw_on_frames:
                self._stamp(frame, indices[place] / clip.fps)
            pair.append(frame.resize((size.width, size.height), self._video.resample).tobytes())
            if len(pair) == 2:
                yield self._picture(b"".join(pair), size, time=place // 2)
                pair.clear()

    def _stamp(self, frame: Image, seconds: float) -> None:
        """The model reads the time off the frame: black on a white outline, at the top left."""
        if not (height := int(min(frame.size) * 0.1)):
            return
        minutes, seconds = divmod(seconds, 60)
        text = f"time: {int(minutes // 60):02}:{int(minutes % 60):02}:{seconds:05.2f}"
        font = ImageFont.truetype(self._font, height) if self._font else None
        outline: dict[str, Any] = {"stroke_width": int(height * 0.1), "stroke_fill": "white"}
        ImageDraw.Draw(frame).text((0, 0), text, "black", font, font_size=height, **outline)

    def _fitted(self, frames: int, height: int, width: int, pixels: Span) -> Size:
        """The nearest size in whole tokens that is within the budget."""
        if max(height, width) > _MOST_OBLONG * min(height, width):
            raise Unfit(
                f"is {width:,} by {height:,} pixels, but one edge may be at most {_MOST_OBLONG} "
                "times the other; crop or pad it"
            )
        unit, area = self._unit, height * width
        grid = [round(edge / unit) for edge in (height, width)]
        if math.prod(grid) * unit**2 > pixels.most:
            shrink = math.sqrt(area / pixels.most)
            grid = [max(math.floor(edge / shrink / unit), 1) for edge in (height, width)]
        elif math.prod(grid) * unit**2 < pixels.least:
            grow = math.sqrt(pixels.least / area)
            grid = [math.ceil(edge * grow / unit) for edge in (height, width)]
        size = Size(frames, grid[0] * unit, grid[1] * unit)
        if (patches := math.prod(size) // self._patch**2) > MAX_PATCHES:
            raise Unfit(
                f"would have {patches:,} patches, and the limit is {MAX_PATCHES:,}; lower "
                "min_pixels in mm_processor_kwargs"
            )
        return size

    def _tokens(self, size: Size) -> int:
        return size.height * size.width // self._unit**2

    def _picture(self, pixels: bytes, size: Size, time: int = 0) -> Picture:
        return Picture.of(pixels, size, size.height // self._unit, size.width // self._unit, time)


def sampled(total: int, fps: float, settings: Budgets) -> list[int]:
    """Evenly spaced frames, from the first on."""
    count: float | None = settings.num_frames
    if count is None:
        count = total / fps * settings.fps if settings.fps else total
        count = min(max(count, settings.frames.least), settings.frames.most, total)
    elif count > total:
        raise Unfit(f"has {total:,} frames, fewer than the {count:,} of num_frames")
    # In single precision, as in transformers: 6.9999999999 is frame 7.
    places = np.arange(0, total, total / count).astype(np.float32)
    return [int(place) for place in places if place < total]


def _usable_font(path: Path) -> Path | None:
    """Without the model's own font, Pillow's serves."""
    if not path.is_file():
        return None
    try:
        ImageFont.truetype(path)
    except OSError as error:
        raise TandemError(f"{path} is damaged: {error}") from None
    return path
