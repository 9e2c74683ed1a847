"""Decodes an image or a video's frames into pictures of a given size."""

from collections.abc import Callable, Iterator, Sequence

from PIL.Image import Image, Resampling

from tandem.core.pictures import Picture, Size
from tandem.media.formats.images import ImageFile
from tandem.media.formats.video_source import VideoSource


def image_pictures(
    image_file: ImageFile, size: Size, unit: int, resample: Resampling
) -> Iterator[Picture]:
    """Its one picture. `unit` is a token's side in pixels."""
    image = image_file.decode().resize((size.width, size.height), resample)
    yield Picture.of(image.tobytes(), size, size.height // unit, size.width // unit)


def video_pictures(
    video: VideoSource,
    indices: Sequence[int],
    size: Size,
    unit: int,
    resample: Resampling,
    draw: Callable[[Image, float], None] | None = None,
) -> Iterator[Picture]:
    """A picture for every `size.frames` of these frames. `draw` gets each with its seconds."""
    parts: list[bytes] = []
    for position, frame in enumerate(video.frames(indices)):
        if position == 0 and (frame.width > frame.height) != (video.width > video.height):
            size = Size(size.frames, size.width, size.height)  # the video is stored rotated
        if draw:
            draw(frame, indices[position] / video.fps)
        # Width first, as torchvision does for transformers. Pillow would choose by the shape.
        resized = frame.resize((size.width, frame.height), resample)
        parts.append(resized.resize((size.width, size.height), resample).tobytes())
        if len(parts) == size.frames:
            yield Picture.of(b"".join(parts), size, size.height // unit, size.width // unit)
            parts.clear()
