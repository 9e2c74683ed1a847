"""Gemma 3: an image is scaled to a square. Pan and scan adds squares for parts of a long one."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any

from PIL.Image import Resampling
from pydantic import Field, PositiveInt

from tandem.core.model_config import ModelFile
from tandem.core.model_files import ModelFiles
from tandem.core.pictures import Picture, Size
from tandem.media.attachment import MediaLayout, Modality
from tandem.media.formats.images import ImageFile
from tandem.media.formats.video_source import VideoSource
from tandem.media.processors.base import ProcessorKwargs
from tandem.media.processors.saved_settings import read_image_settings

_IMAGE, _BEGIN = "<image_soft_token>", "<start_of_image>"
_SQUARE = f"\n\n{_BEGIN}{_IMAGE}<end_of_image>\n\n"
_MAX_CROPS = 32

Box = tuple[int, int, int, int]  # left, top, right and bottom
_CropSize = Annotated[int, Field(ge=_MAX_CROPS)]  # so that rounding leaves no crop empty
_Crops = Annotated[int, Field(ge=1, le=_MAX_CROPS)]


class _Vision(ModelFile):
    image_size: PositiveInt = 224


class _Config(ModelFile):
    vision_config: _Vision = _Vision()
    mm_tokens_per_image: PositiveInt = 256


class Gemma3Settings(ModelFile):
    resample: Resampling = Resampling.BILINEAR
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: _CropSize = 256
    pan_and_scan_max_num_crops: _Crops = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2


class _Kwargs(ProcessorKwargs):
    do_pan_and_scan: bool | None = None
    pan_and_scan_min_crop_size: _CropSize | None = None
    pan_and_scan_max_num_crops: _Crops | None = None
    pan_and_scan_min_ratio_to_activate: float | None = None


class Gemma3Processor:
    placeholders: Mapping[Modality, str] = {"image": _IMAGE}
    template_placeholders: Mapping[str, Modality] = {_BEGIN: "image"}

    def __init__(self, files: ModelFiles) -> None:
        config = _Config.parse(files.config, files.folder / "config.json")
        self._side, self._tokens = config.vision_config.image_size, config.mm_tokens_per_image
        required = {"size": {"height": self._side, "width": self._side}}
        self._defaults = read_image_settings(Gemma3Settings, files.folder, required)

    def settings(self, mm_kwargs: Mapping[str, Any]) -> Gemma3Settings:
        given = _Kwargs.parse(mm_kwargs).model_dump(exclude_none=True)
        return self._defaults.model_copy(update=given)

    def image_layout(self, image: ImageFile, settings: Gemma3Settings) -> MediaLayout:
        crops = _pan_and_scan(image.width, image.height, settings)
        text, count = _SQUARE, 1 + len(crops)
        if crops:  # the words that the model was trained with
            text = f"Here is the original image {_SQUARE} and here are some crops to help you see "
            text += "better " + " ".join([_SQUARE] * len(crops))
        decode = partial(self._decode, image, crops)
        return MediaLayout(text, (self._tokens,) * count, count * 3 * self._side**2, crops, decode)

    def video_layout(self, video: VideoSource, settings: Gemma3Settings) -> MediaLayout:
        raise AssertionError("it has no placeholder for videos")

    def _decode(self, image_file: ImageFile, crops: tuple[Box, ...]) -> Iterator[Picture]:
        image, side, rows = image_file.decode(), self._side, math.isqrt(self._tokens)
        for box in (None, *crops):
            square = (image.crop(box) if box else image).resize(
                (side, side), self._defaults.resample
            )
            yield Picture.of(square.tobytes(), Size(1, side, side), rows, rows)


def _pan_and_scan(width: int, height: int, settings: Gemma3Settings) -> tuple[Box, ...]:
    """Cuts the longer edge into equal parts that are about square, unless they would be small."""
    long, short, least = max(width, height), min(width, height), settings.pan_and_scan_min_crop_size
    if not settings.do_pan_and_scan or long / short < settings.pan_and_scan_min_ratio_to_activate:
        return ()
    count = max(min(math.floor(long / short + 0.5), long // least), 2)
    step = math.ceil(long / min(count, settings.pan_and_scan_max_num_crops))
    if min(step, short) < least:
        return ()
    spans = [(start, min(start + step, long)) for start in range(0, long, step)]
    return tuple((a, 0, b, height) if width >= height else (0, a, width, b) for a, b in spans)
