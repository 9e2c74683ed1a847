"""The image files that people send."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from tandem.core.errors import RequestError
from tests.media.sample_media import encode_image, image, photo, pixels, user

PHOTO = photo(112, 84)  # a size that the small ERNIE keeps
GREY = PHOTO.convert("L")
PALETTE = PHOTO.quantize(200)
CLEAR_CORNER = np.array(PHOTO.convert("RGBA"))
CLEAR_CORNER[:28, :28, 3] = 0
WHITE_CORNER = np.where(CLEAR_CORNER[..., 3:], CLEAR_CORNER[..., :3], 255)
SECOND_FRAME = {"save_all": True, "append_images": [photo(112, 84, seed=1)]}


def decoded_pixels(pipeline, source):
    [picture] = pipeline(user(source if isinstance(source, dict) else image(source))).pictures
    return pixels(picture)[0].astype(int)


def distance(first, second):
    first, second = (np.asarray(x, int) for x in (first, second))
    assert first.shape == second.shape
    return np.abs(first - second).mean()


def blank_png(width, height):
    """Whole and valid, and a few kilobytes at any size."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = chunk(b"IHDR", struct.pack(">II5B", width, height, 1, 0, 0, 0, 0))
    rows = chunk(b"IDAT", zlib.compress(bytes(height * (1 + -(-width // 8))), 1))
    return b"\x89PNG\r\n\x1a\n" + header + rows + chunk(b"IEND", b"")


@pytest.fixture
def no_decoding(monkeypatch):
    def load(_):
        pytest.fail("pixels were decoded")

    return lambda: monkeypatch.setattr(ImageFile.ImageFile, "load", load)


FILES = {  # how it is saved, what it shows, and the mean error that its compression may bring
    "png": (PHOTO, "PNG", {}, PHOTO, 0),
    "jpeg": (PHOTO, "JPEG", {"quality": 95}, PHOTO, 3),
    "progressive jpeg": (PHOTO, "JPEG", {"quality": 95, "progressive": True}, PHOTO, 3),
    "phone's jpeg with a second image": (PHOTO, "MPO", SECOND_FRAME | {"quality": 95}, PHOTO, 3),
    "cmyk jpeg": (PHOTO.convert("CMYK"), "JPEG", {"quality": 95}, PHOTO, 3),
    "grey jpeg": (GREY, "JPEG", {"quality": 95}, GREY.convert("RGB"), 3),
    "webp": (PHOTO, "WEBP", {"quality": 95}, PHOTO, 3),
    "animated webp": (PHOTO, "WEBP", SECOND_FRAME | {"lossless": True}, PHOTO, 0),
    "animated png": (PHOTO, "PNG", SECOND_FRAME, PHOTO, 0),
    "animated gif": (PALETTE, "GIF", SECOND_FRAME, PALETTE.convert("RGB"), 0),
    "palette png": (PALETTE, "PNG", {}, PALETTE.convert("RGB"), 0),
    "1-bit png": (GREY.convert("1"), "PNG", {}, GREY.convert("1").convert("RGB"), 0),
    "16-bit png": (np.asarray(GREY, np.uint16) * 257, "PNG", {}, GREY.convert("RGB"), 0),
    "transparent png": (CLEAR_CORNER, "PNG", {}, WHITE_CORNER, 0),
    "transparent webp": (CLEAR_CORNER, "WEBP", {"lossless": True}, WHITE_CORNER, 0),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_pixels_that_a_viewer_shows(ernie, name):
    source, format, options, expected, error = FILES[name]
    source = Image.fromarray(source) if isinstance(source, np.ndarray) else source.copy()
    assert (
        distance(decoded_pixels(ernie, encode_image(source, format, **options)), expected) <= error
    )


@pytest.mark.parametrize(
    ("mode", "format"), [("P", "GIF"), ("P", "PNG"), ("L", "PNG"), ("I;16", "PNG"), ("LA", "PNG")]
)
def test_what_is_transparent_becomes_white(ernie, mode, format):
    black = Image.new(mode, (56, 56))
    assert not decoded_pixels(ernie, encode_image(black.convert("L"), format)).any()
    options = {} if mode == "LA" else {"transparency": 0}
    assert (decoded_pixels(ernie, encode_image(black, format, **options)) == 255).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright(ernie, format):
    for orientation in range(10):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        data = encode_image(PHOTO, format, exif=exif.tobytes())
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert expected.size == PHOTO.size[:: -1 if 5 <= orientation <= 8 else 1]
        opened = {"type": "image_pil", "image_pil": Image.open(io.BytesIO(data))}
        assert distance(decoded_pixels(ernie, opened), expected) == 0
        if format != "TIFF":
            assert distance(decoded_pixels(ernie, data), expected) == 0


def test_damaged_exif_data_does_not_spoil_a_photo(ernie):
    data = encode_image(PHOTO, "JPEG", quality=95, exif=b"Exif\0\0no notes at all")
    assert distance(decoded_pixels(ernie, data), PHOTO) < 3


def test_extreme_sizes_are_resized_or_refused(ernie, idefics3):
    assert decoded_pixels(ernie, photo(1, 1)).shape == (56, 56, 3)
    assert decoded_pixels(ernie, blank_png(3000, 2000)).shape == (168, 252, 3)
    assert len(idefics3(user(image(photo(1, 5000)))).pictures) == 3
    with pytest.raises(RequestError, match=r"1 by 5,000 pixels.*at most 200 times"):
        decoded_pixels(ernie, photo(1, 5000))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(9000, 9000), (12_000, 12_000), (15_000, 15_000)])
def test_too_many_pixels_are_refused_before_decoding(idefics3, no_decoding, size):
    no_decoding()
    with pytest.raises(RequestError, match="pixels, and the limit is 80,000,000"):
        decoded_pixels(idefics3, blank_png(*size))


def test_a_prompt_that_cannot_run_is_refused_before_decoding(ernie, no_decoding):
    large = image(photo(224, 224))
    no_decoding()
    with pytest.raises(RequestError, match=r"1,920 tokens of images.*may have 4,000"):
        ernie(user("x" * 2000, *[large] * 30))
    with pytest.raises(RequestError, match="max_tokens is 3999"):
        ernie(user(large), params={"max_tokens": 3999})
    with pytest.raises(RequestError, match="33 images, but --limit-mm-per-prompt allows 32"):
        ernie(user(*[large] * 20), user(*[large] * 13))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_truncated_file_is_refused_with_its_location(ernie, format):
    data = encode_image(PHOTO, format)
    for length in (0, 1, 20, len(data) // 2, len(data) - 100):
        with pytest.raises(RequestError, match=r"^the image at messages\[0\].content\[2\] is "):
            ernie(user(image(data), "and", image(data[:length])))


@pytest.mark.parametrize("format", ["BMP", "EPS", "TIFF"])
def test_no_other_reader_of_pillow_sees_a_file(ernie, format):
    with pytest.raises(RequestError, match="not a JPEG, PNG, WebP or GIF file"):
        decoded_pixels(ernie, encode_image(PHOTO, format))
