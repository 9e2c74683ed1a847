"""Fetches a request's images and videos and lays them out, within the server's limits."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from PIL.Image import Image

from tandem.core.errors import RequestError, short_repr
from tandem.core.media_settings import MediaSettings
from tandem.core.pictures import Picture
from tandem.media.attachment import Attachment, MediaError, MediaLayout, ReserveMemory
from tandem.media.decoded_cache import DecodedCache
from tandem.media.formats.images import ImageFile
from tandem.media.processors.base import KWARGS_FIELD, MultiModalProcessor
from tandem.media.urls.local import (
    MAX_FILE_BYTES,
    read_data_url,
    read_file_url,
    too_large_error,
    url_scheme,
)

_DECODED_CACHE_BYTES = 256 << 20


@dataclass(frozen=True)
class MediaContext:
    """What one request's media need: the downloaded files by URL, and its memory budget."""

    downloads: Mapping[str, bytes] = field(default_factory=dict)
    reserve: ReserveMemory = lambda size: None


def remote_attachments(attachments: Iterable[Attachment]) -> list[Attachment]:
    return [
        attachment
        for attachment in attachments
        if isinstance(attachment.source, str) and url_scheme(attachment.source) in ("http", "https")
    ]


class MediaConnector:
    """Call `check`, then `download` if any URL is remote, then `layouts`."""

    def __init__(self, processor: MultiModalProcessor[Any] | None, settings: MediaSettings) -> None:
        self._processor = processor
        self._settings = settings
        self._cache = DecodedCache(_DECODED_CACHE_BYTES)

    def check(self, attachments: Sequence[Attachment], mm_kwargs: Mapping[str, Any]) -> None:
        """Rejects what can be rejected without reading any file."""
        processor, limits = self._processor, self._settings.media_counts
        for attachment in attachments:
            if processor is None or attachment.modality not in processor.placeholders:
                supported = "text and images" if processor else "text"
                with attachment.as_request_error():
                    raise MediaError(f"cannot be used, since the model takes only {supported}")
        for modality, count in Counter(attachment.modality for attachment in attachments).items():
            if count > limits[modality]:
                raise RequestError(
                    "messages",
                    f"messages have {count:,} {modality}{'s' * (count > 1)}, but "
                    f"--limit-mm-per-prompt allows {limits[modality]:,}",
                )
        if processor:
            processor.settings(mm_kwargs)
        elif mm_kwargs:
            raise RequestError(
                KWARGS_FIELD, f"{KWARGS_FIELD} is not supported: the model takes only text"
            )

    async def download(
        self, attachments: Sequence[Attachment], reserve: ReserveMemory = MediaContext.reserve
    ) -> MediaContext:
        if not (remote := remote_attachments(attachments)):
            return MediaContext({}, reserve)
        from tandem.media.urls.downloads import Downloader  # aiohttp is slow to import

        downloads = await Downloader(self._settings.media_hosts, reserve).fetch(remote)
        return MediaContext(downloads, reserve)

    def layouts(
        self,
        attachments: Sequence[Attachment],
        mm_kwargs: Mapping[str, Any],
        media_context: MediaContext,
        salt: str | None = None,
    ) -> list[MediaLayout]:
        """Reads the files and their headers, and decodes nothing."""
        self.check(attachments, mm_kwargs)
        layouts, bytes_left = [], MAX_FILE_BYTES
        for attachment in attachments:
            with attachment.as_request_error():
                source = self._read_source(attachment.source, media_context, bytes_left)
                bytes_left -= len(source) if isinstance(source, bytes) else 0
                layouts.append(
                    self._make_layout(attachment, source, mm_kwargs, media_context.reserve, salt)
                )
        return layouts

    def _read_source(
        self, source: str | Image, media_context: MediaContext, limit: int
    ) -> bytes | Image:
        if isinstance(source, Image):
            return source
        if url_scheme(source) == "data":
            data = read_data_url(source, limit)
        elif url_scheme(source) == "file":
            data = read_file_url(source, self._settings.allowed_local_media_path, limit)
        elif source in media_context.downloads:
            data = media_context.downloads[source]
        else:
            raise MediaError(
                f"needs a data, http, https or file URL; got {short_repr(source[:100])}"
            )
        if len(data) > limit:
            raise too_large_error()
        return data

    def _make_layout(
        self,
        attachment: Attachment,
        source: bytes | Image,
        mm_kwargs: Mapping[str, Any],
        reserve: ReserveMemory,
        salt: str | None,
    ) -> MediaLayout:
        assert self._processor
        settings = self._processor.settings(mm_kwargs)
        if attachment.modality == "video":
            from tandem.media.formats.videos import VideoFile  # FFmpeg's libraries are large

            assert isinstance(source, bytes)
            video = VideoFile(source)
            layout, scratch = self._processor.video_layout(video, settings), video.scratch_bytes
        else:
            image = ImageFile(source)
            layout, scratch = self._processor.image_layout(image, settings), image.scratch_bytes
        decode_file = partial(_decode_within_budget, layout, scratch, reserve)

        def decode_or_reuse() -> tuple[Picture, ...]:
            with attachment.as_request_error():
                if isinstance(source, Image):  # not cached, since its owner may change it
                    return tuple(decode_file())
                # The salt is in the key, or the time saved would reveal what others have sent.
                key = (hashlib.sha256(source).digest(), attachment.modality, layout.cache_key, salt)
                return self._cache.get(key, decode_file)

        return replace(layout, decode=decode_or_reuse)


def _decode_within_budget(
    layout: MediaLayout, scratch_bytes: int, reserve: ReserveMemory
) -> Iterator[Picture]:
    """Reserves the decoder's memory too: a small file can be huge until it is resized."""
    reserve(scratch_bytes)
    for picture in layout.decode():
        reserve(0)  # stops a long video whose client has left
        yield picture
    reserve(-scratch_bytes)
