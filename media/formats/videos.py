"""Video files, through PyAV: first the packets alone, then the frames that are wanted."""

import io
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import av
from av.container import InputContainer
from av.video.stream import VideoStream
from PIL.Image import Image, Transpose

from tandem.media.attachment import MediaError

MAX_FRAME_PIXELS = 4096 * 4096
MAX_FRAMES = 108_000  # an hour at 30 a second
MAX_VIDEO_PIXELS = 20_000_000_000  # in all frames, since all are decoded: five minutes of 1080p

_DAMAGED = "is damaged or cut short; send it again"
_DECODERS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mjpeg", "prores", "gif")
_SAFE_OPTIONS = {
    # Other formats, playlists above all, make FFmpeg open the files and URLs that they name.
    "format_whitelist": "mov,matroska,gif",
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join(_DECODERS),
    "max_pixels": str(MAX_FRAME_PIXELS),  # opening a file may decode a frame
}
_TRANSPOSES = {  # by the upper left corner of the display matrix
    (-1, 0, 0, 1): Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Transpose.ROTATE_180,
    (1, 0, 0, -1): Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Transpose.TRANSPOSE,
    (0, 1, -1, 0): Transpose.ROTATE_270,
    (0, -1, -1, 0): Transpose.TRANSVERSE,
    (0, -1, 1, 0): Transpose.ROTATE_90,
}
_PADDING = 512
_SCRATCH_BYTES_PER_PIXEL = 40  # the decoder's reference frames, and our copies


class VideoFile:
    """A VideoSource. It counts its frames, since many files give no number, or a wrong one."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        with self._open() as (container, stream):
            self.width, self.height = stream.codec_context.width, stream.codec_context.height
            self.count, seconds = _count_frames_and_seconds(container, stream)
            index = stream.index_entries
            if len(index) and index[-1].pos + index[-1].size > len(data):
                raise MediaError(_DAMAGED)
            has_frame_count = stream.frames and container.format.name != "gif"
            rate = stream.average_rate if has_frame_count or not seconds else self.count / seconds
            self.fps = float(rate or 24)
        self.scratch_bytes = _SCRATCH_BYTES_PER_PIXEL * self.width * self.height
        size = f"{self.width:,} by {self.height:,} pixels"
        if not 0 < self.width * self.height <= MAX_FRAME_PIXELS:
            raise MediaError(
                f"has frames of no stated size, or of over {MAX_FRAME_PIXELS:,} pixels"
            )
        if self.count * self.width * self.height > MAX_VIDEO_PIXELS:
            raise MediaError(
                f"has {self.count:,} frames of {size}, and the limit is {MAX_VIDEO_PIXELS:,} "
                "pixels in all; shorten it or scale it down"
            )

    def frames(self, indices: Sequence[int]) -> Iterator[Image]:
        num_yielded, last, rotation = 0, None, None
        with self._open() as (container, stream):
            # A stream may grow midway, within the limits. Decoders count their padding too.
            padded = (self.width + _PADDING) * (self.height + _PADDING)
            max_pixels = max(padded, min(MAX_FRAME_PIXELS, MAX_VIDEO_PIXELS // self.count))
            stream.codec_context.options = {"max_pixels": str(max_pixels)}
            for index, last in enumerate(container.decode(stream)):
                rotation = rotation if index else _display_transpose(last)
                while indices[num_yielded] == index:
                    yield _upright(last, rotation)
                    if (num_yielded := num_yielded + 1) == len(indices):
                        return
            if last is None:
                raise MediaError("has no frame that can be decoded")
            for _ in indices[
                num_yielded:
            ]:  # a clip cut from a longer one has packets that show nothing
                yield _upright(last, rotation)

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        try:
            with av.open(
                io.BytesIO(self._data), "r", options=_SAFE_OPTIONS, metadata_errors="replace"
            ) as container:
                yield container, _main_stream(container)
        except (av.FFmpegError, OSError, ValueError):
            raise MediaError(
                "is not an MP4, MOV, WebM, MKV or GIF file, or is damaged or cut short"
            ) from None


def _main_stream(container: InputContainer) -> VideoStream:
    cover = av.stream.Disposition.attached_pic
    stream = next((s for s in container.streams.video if not s.disposition & cover), None)
    if stream is None:
        raise MediaError("has no video track")
    if stream.codec_context is None or stream.codec_context.name not in _DECODERS:
        raise MediaError("has a codec that is not supported; encode it as H.264, HEVC, VP9 or AV1")
    return stream


def _count_frames_and_seconds(container: InputContainer, stream: VideoStream) -> tuple[int, float]:
    """The seconds are 0 if the file has no timestamps."""
    count, spans = 0, []
    for index, packet in enumerate(container.demux(stream)):
        if index > MAX_FRAMES:
            raise MediaError(f"has more than {MAX_FRAMES:,} frames; shorten it")
        if packet.is_corrupt:
            raise MediaError(_DAMAGED)
        if packet.size and not packet.is_discard:
            count += 1
            if packet.pts is not None:
                spans.append((packet.pts, packet.duration or 0))
    if not count:
        raise MediaError("has no frames")
    if not spans or not stream.time_base:
        return count, 0
    (first, _), (last, length) = min(spans), max(spans)
    ticks = last - first + (length if length > 0 else (last - first) / max(count - 1, 1))
    return count, float(ticks * stream.time_base)


def _display_transpose(frame: av.VideoFrame) -> Transpose | None:
    """Reads the display matrix: PyAV's `rotation` would turn a mirrored video upside down."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    scale = max(abs(a), abs(b), abs(c), abs(d), 1)
    return _TRANSPOSES.get((round(a / scale), round(b / scale), round(c / scale), round(d / scale)))


def _upright(frame: av.VideoFrame, rotation: Transpose | None) -> Image:
    image = frame.to_image()
    return image if rotation is None else image.transpose(rotation)
