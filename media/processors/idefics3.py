"""Idefics3 and SmolVLM: an image becomes square tiles, and then one square with all of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL.Image import Image, Resampling
from pydantic import Field, PositiveInt

from tandem.core.errors import TandemError
from tandem.core.files import read_json
from tandem.core.model_config import ModelFile, image_settings
from tandem.core.pictures import Picture, Size
from tandem.media.attachment import Kind, Layout
from tandem.media.formats.images import Still
from tandem.media.formats.video_source import Clip
from tandem.media.processors.base import Budget

_LONGEST_EDGE = 4096
_IMAGE, _BORDER = "<image>", "<fake_token_around_image>"

Extent = tuple[int, int]  # width and height


class _Vision(ModelFile):
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32


class _Config(ModelFile):
    vision_config: _Vision = _Vision()
    scale_factor: PositiveInt = 2


class _Edge(ModelFile):
    longest_edge: PositiveInt


class _Preprocessing(ModelFile):
    size: _Edge | None = None
    max_image_size: _Edge | None = None
    do_resize: bool = True
    do_image_splitting: bool = True
    resample: Resampling = Resampling.LANCZOS


class _EdgeBudget(Budget):
    longest_edge: int = Field(ge=1, le=_LONGEST_EDGE)


class _Budget(Budget):
    size: _EdgeBudget | None = None
    do_image_splitting: bool | None = None


@dataclass(frozen=True)
class Tiling:
    longest_edge: int | None  # None leaves an image its size, if that is not too large
    splits: bool


class Idefics3Processor:
    placeholders: Mapping[Kind, str] = {"image": _IMAGE}
    spellings: Mapping[str, Kind] = {_IMAGE: "image"}

    def __init__(self, folder: Path) -> None:
        config = _Config.parse(read_json(folder / "config.json"), folder / "config.json")
        source = f"the image settings in {folder}"
        self._own = own = _Preprocessing.parse(image_settings(folder), source)
        self._tile = config.vision_config.image_size
        self._side = self._tile // config.vision_config.patch_size // config.scale_factor  # tokens
        if own.max_image_size and own.max_image_size.longest_edge != self._tile:
            raise TandemError(
                f"{source}: max_image_size is {own.max_image_size.longest_edge}, but config.json "
                f"has an image_size of {self._tile}"
            )

    def settings(self, budget: Mapping[str, Any]) -> Tiling:
        asked, own = _Budget.parse(budget), self._own
        size, splits = asked.size or own.size, asked.do_image_splitting
        edge = size.longest_edge if size else 4 * self._tile
        return Tiling(
            edge if own.do_resize or asked.size else None,
            own.do_image_splitting if splits is None else splits,
        )

    def image(self, still: Still, settings: Tiling) -> Layout:
        tile, first = self._tile, (still.width, still.height)
        if settings.longest_edge:
            first = _with_longest_edge(first, settings.longest_edge, step=2)
        if max(first) > _LONGEST_EDGE:
            first = _with_longest_edge(first, _LONGEST_EDGE, step=1)
        whole = (tile, tile)
        if settings.splits:
            whole = _with_longest_edge(first, _rounded_up(max(first), tile), step=tile)
        rows = _rows_of_corners(whole, tile)
        text = "".join(
            "".join(f"{_BORDER}<row_{y // tile + 1}_col_{x // tile + 1}>{_IMAGE}" for x, y in row)
            + "\n"
            for row in rows
        )
        text += "\n" * bool(rows) + f"{_BORDER}<global-img>{_IMAGE}{_BORDER}"
        count, render = 1 + sum(map(len, rows)), partial(self._render, still, first, whole)
        return Layout(text, (self._side**2,) * count, count * tile**2 * 3, (first, whole), render)

    def video(self, clip: Clip, settings: Tiling) -> Layout:
        raise AssertionError("it has no placeholder for videos")

    def _render(self, still: Still, first: Extent, whole: Extent) -> Iterator[Picture]:
        """It resizes in steps, as the model saw its images in training."""
        tile, resample = self._tile, self._own.resample
        image = still.decode().resize(first, resample).resize(whole, resample)
        for row in _rows_of_corners(whole, tile):
            for x, y in row:
                yield self._picture(image.crop((x, y, x + tile, y + tile)))
        yield self._picture(image.resize((tile, tile), resample))

    def _picture(self, square: Image) -> Picture:
        return Picture.of(square.tobytes(), Size(1, *square.size), self._side, self._side)


def _with_longest_edge(extent: Extent, edge: int, step: int) -> Extent:
    """The other edge keeps the proportion, rounded up to a step. The order of the divisions is
    transformers', and decides some roundings."""
    proportion = extent[0] / extent[1]
    other = int(edge / proportion) if proportion >= 1 else int(edge * proportion)
    other = max(_rounded_up(other, step), 1)
    return (edge, other) if proportion >= 1 else (other, edge)


def _rounded_up(value: int, step: int) -> int:
    return value + -value % step


def _rows_of_corners(whole: Extent, tile: int) -> list[list[tuple[int, int]]]:
    """An image that fits one tile is not split."""
    if max(whole) <= tile:
        return []
    return [[(x, y) for x in range(0, whole[0], tile)] for y in range(0, whole[1], tile)]
