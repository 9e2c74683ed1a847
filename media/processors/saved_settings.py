"""A model's saved settings for images and videos, checked against what its tower will do."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from tandem.core.errors import TandemError, short_repr
from tandem.core.files import read_json
from tandem.core.model_config import ModelFile, image_settings

_NORMALIZATION = ("image_mean", "image_std", "rescale_factor", "do_rescale")

Saved = TypeVar("Saved", bound=ModelFile)


def video_settings(folder: Path) -> dict[str, Any]:
    """transformers 5 nests what 4 saved in a file of its own."""
    nested = read_json(folder / "processor_config.json").get("video_processor")
    if isinstance(nested, dict):
        return nested
    return read_json(folder / "video_preprocessor_config.json")


def read_image_settings(kind: type[Saved], folder: Path, required: Mapping[str, object]) -> Saved:
    """`required` has the only value that some keys may have, if they are there."""
    return _parse(kind, image_settings(folder), required, f"the image settings in {folder}")


def read_video_settings(kind: type[Saved], folder: Path, required: Mapping[str, object]) -> Saved:
    """The tower normalizes frames as it does images."""
    images = image_settings(folder)
    shared = {key: images[key] for key in _NORMALIZATION if images.get(key) is not None}
    required = {"do_sample_frames": True, **shared, **required}
    return _parse(kind, video_settings(folder), required, f"the video settings in {folder}")


def _parse(
    kind: type[Saved], settings: dict[str, Any], required: Mapping[str, object], source: str
) -> Saved:
    for key, value in {"do_resize": True, **required}.items():
        if settings.get(key) not in (None, value):
            raise TandemError(
                f"{source}: {key} is {short_repr(settings[key])}, but with this model's other "
                f"settings only {short_repr(value)} is supported"
            )
    return kind.parse(settings, source)
