"""Image files: first the header alone, then the pixels, upright and in RGB."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.Image import Transpose

from tandem.media.attachment import MediaError

MAX_IMAGE_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")  # some of Pillow's other readers start programs
_TRANSPOSES = {  # by EXIF orientation; from 5 on, width and height change places
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


class ImageFile:
    """An image, or an animation's first frame. Pixels are held only while `decode` runs."""

    def __init__(self, source: bytes | Image.Image) -> None:
        self._source = source
        with _translate_errors():
            image = self._open()
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise _too_many_pixels_error(f"{image.width:,} by {image.height:,}")
        if not image.width * image.height:
            raise MediaError("has no pixels")
        if image is source:
            with _translate_errors():
                image.load()  # this turns some formats upright, and drops their EXIF orientation
        self._orientation = _exif_orientation(image)
        # Pillow keeps four bytes a pixel. Alpha and WebP's decoder each need more copies.
        copies = 4 if image.has_transparency_data or image.format == "WEBP" else 2
        self.scratch_bytes = 4 * copies * image.width * image.height
        self.width, self.height = image.size[:: -1 if self._orientation >= 5 else 1]

    def decode(self) -> Image.Image:
        with _translate_errors():
            image = _to_rgb(self._open())
            return (
                image.transpose(_TRANSPOSES[self._orientation]) if self._orientation > 1 else image
            )

    def _open(self) -> Image.Image:
        if isinstance(self._source, Image.Image):
            return self._source
        return Image.open(io.BytesIO(self._source), formats=_FORMATS)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise MediaError("is not a JPEG, PNG, WebP or GIF file, or its start is damaged") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_many_pixels_error("too many") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise MediaError(f"is damaged or cut short ({str(error)[:100]}); send it again") from None


def _too_many_pixels_error(size: str) -> MediaError:
    return MediaError(f"has {size} pixels, and the limit is {MAX_IMAGE_PIXELS:,}; scale it down")


def _exif_orientation(image: Image.Image) -> int:
    """Damaged EXIF data is ignored, as in a browser."""
    with suppress(Exception):
        # PNG's own getexif would decode the pixels, in case EXIF data follows them.
        found = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        return int(found) if found and found in _TRANSPOSES else 1
    return 1


def _to_rgb(image: Image.Image) -> Image.Image:
    """What is transparent becomes white."""
    image.load()
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip and not scale
        wide, transparent = image.convert("I"), image.info.get("transparency")
        image = wide.point([255 if v == transparent else v >> 8 for v in range(1 << 16)], "L")
        image.info.pop("transparency", None)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
