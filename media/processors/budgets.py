"""Bounds on a picture's area and a video's frames, for the families that take any resolution."""

import math
from typing import Annotated, NamedTuple

from pydantic import Field, PositiveInt

from tandem.core.errors import RequestError
from tandem.core.model_config import ModelFile
from tandem.core.pictures import MAX_PATCHES, Size
from tandem.media.attachment import MediaError
from tandem.media.formats.video_source import MAX_SAMPLED_FRAMES
from tandem.media.processors.base import KWARGS_FIELD, ProcessorKwargs

_MAX_ASPECT_RATIO = 200

Pixels = Annotated[int, Field(ge=1, le=1 << 30)]
Frames = Annotated[int, Field(ge=1, le=MAX_SAMPLED_FRAMES)]
Rate = Annotated[float, Field(gt=0, le=1000)]


class Bounds(NamedTuple):
    min: int
    max: int


class Area(ModelFile):
    shortest_edge: PositiveInt | None = None  # transformers' names for min and max pixels
    longest_edge: PositiveInt | None = None


class AreaBudget(ProcessorKwargs):
    shortest_edge: Pixels | None = None
    longest_edge: Pixels | None = None


def resolve_bounds(
    unit: str, defaults: Bounds, lower: int | None, upper: int | None, limit: int
) -> Bounds:
    """If a request gives only one bound, the model's other bound yields to it."""
    if lower and upper and lower > upper:
        raise RequestError(
            KWARGS_FIELD,
            f"{KWARGS_FIELD} has min_{unit} of {lower:,}, which is above max_{unit} of {upper:,}",
        )
    upper = min(upper or max(defaults.max, lower or 0), limit)
    return Bounds(min(lower or defaults.min, upper), upper)


def refuse_rate_and_count(fps: float | None, num_frames: int | None) -> None:
    if fps and num_frames:
        raise RequestError(KWARGS_FIELD, f"{KWARGS_FIELD} may set fps or num_frames, but not both")


def fit_area(
    height: int, width: int, unit: int, pixels: Bounds, frames: int = 1
) -> tuple[int, int]:
    """The nearest height and width in whole units at which so many frames are within `pixels`."""
    if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
        raise MediaError(
            f"is {width:,} by {height:,} pixels, but one edge may be at most "
            f"{_MAX_ASPECT_RATIO} times the other; crop or pad it"
        )
    area, grid = frames * height * width, [round(edge / unit) for edge in (height, width)]
    if frames * math.prod(grid) * unit**2 > pixels.max:
        shrink = math.sqrt(area / pixels.max)
        grid = [max(math.floor(edge / shrink / unit), 1) for edge in (height, width)]
    elif frames * math.prod(grid) * unit**2 < pixels.min:
        grow = math.sqrt(pixels.min / area)
        grid = [math.ceil(edge * grow / unit) for edge in (height, width)]
    return grid[0] * unit, grid[1] * unit


def require_room(size: Size, patch: int) -> Size:
    if (patches := math.prod(size) // patch**2) > MAX_PATCHES:
        raise MediaError(
            f"would have {patches:,} patches, and the limit is {MAX_PATCHES:,}; lower "
            "min_pixels in mm_processor_kwargs"
        )
    return size
