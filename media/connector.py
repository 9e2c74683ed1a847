"""From a request's attachments to their layouts, within the server's limits."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from PIL.Image import Image

from tandem.core.config import MediaSettings
from tandem.core.errors import RequestError, short_repr
from tandem.core.pictures import Picture
from tandem.media.attachment import Attachment, Layout, Reserve, Unfit
from tandem.media.decoded_cache import Shelf
from tandem.media.formats.images import Still
from tandem.media.processors.base import FIELD, Processor
from tandem.media.urls.local import (
    MAX_FILE_BYTES,
    read_data_url,
    read_file_url,
    scheme_of,
    too_many_bytes,
)

_SHELF_BYTES = 256 << 20


@dataclass(frozen=True)
class MediaContext:
    """What a request's caller provides for its attachments."""

    downloads: Mapping[str, bytes] = field(default_factory=dict)
    reserve: Reserve = lambda size: None


def remote_attachments(attachments: Iterable[Attachment]) -> list[Attachment]:
    return [
        attachment
        for attachment in attachments
        if isinstance(attachment.source, str) and scheme_of(attachment.source) in ("http", "https")
    ]


class Reader:
    def __init__(self, processor: Processor[Any] | None, settings: MediaSettings) -> None:
        self._processor = processor
        self._settings = settings
        self._shelf = Shelf(_SHELF_BYTES)

    def check(self, attachments: Sequence[Attachment], budget: Mapping[str, Any]) -> None:
        """Refuses what it can without a look at any file."""
        processor, limits = self._processor, self._settings.media_counts
        for attachment in attachments:
            if processor is None or attachment.kind not in processor.placeholders:
                takes = "text and images" if processor else "text"
                with attachment.blamed():
                    raise Unfit(f"cannot be used, since the model takes only {takes}")
        for kind, count in Counter(attachment.kind for attachment in attachments).items():
            if count > limits[kind]:
                raise RequestError(
                    "messages",
                    f"messages have {count:,} {kind}{'s' * (count > 1)}, but "
                    f"--limit-mm-per-prompt allows {limits[kind]:,}",
                )
        if processor:
            processor.settings(budget)
        elif budget:
            raise RequestError(FIELD, f"{FIELD} is not supported: the model takes only text")

    async def download(
        self, attachments: Sequence[Attachment], reserve: Reserve = MediaContext.reserve
    ) -> MediaContext:
        if not (wanted := remote_attachments(attachments)):
            return MediaContext({}, reserve)
        from tandem.media.urls.downloads import Downloads

        return MediaContext(
            await Downloads(self._settings.media_hosts, reserve).fetch(wanted), reserve
        )

    def layouts(
        self,
        attachments: Sequence[Attachment],
        budget: Mapping[str, Any],
        media_context: MediaContext,
        salt: str | None = None,
    ) -> list[Layout]:
        """Reads the files and their headers, and decodes nothing."""
        self.check(attachments, budget)
        layouts, left = [], MAX_FILE_BYTES
        for attachment in attachments:
            with attachment.blamed():
                source = self._content(attachment.source, media_context, left)
                left -= len(source) if isinstance(source, bytes) else 0
                layouts.append(
                    self._layout(attachment, source, budget, media_context.reserve, salt)
                )
        return layouts

    def _content(
        self, source: str | Image, media_context: MediaContext, most: int
    ) -> bytes | Image:
        if isinstance(source, Image):
            return source
        if scheme_of(source) == "data":
            data = read_data_url(source, most)
        elif scheme_of(source) == "file":
            data = read_file_url(source, self._settings.allowed_local_media_path, most)
        elif source in media_context.downloads:
            data = media_context.downloads[source]
        else:
            raise Unfit(f"needs a data, http, https or file URL; got {short_repr(source[:100])}")
        if len(data) > most:
            raise too_many_bytes()
        return data

    def _layout(
        self,
        attachment: Attachment,
        source: bytes | Image,
        budget: Mapping[str, Any],
        reserve: Reserve,
        salt: str | None,
    ) -> Layout:
        assert self._processor
        settings = self._processor.settings(budget)
        if attachment.kind == "video":
            from tandem.media.formats.videos import VideoFile

            assert isinstance(source, bytes)
            clip = VideoFile(source)
            layout, scratch = self._processor.video(clip, settings), clip.scratch_bytes
        else:
            still = Still(source)
            layout, scratch = self._processor.image(still, settings), still.scratch_bytes
        decode = partial(_decoded, layout, scratch, reserve)

        def render() -> tuple[Picture, ...]:
            with attachment.blamed():
                if isinstance(source, Image):  # which its owner may change
                    return tuple(decode())
                # With the salt, or the time saved would tell what others have sent.
                key = (hashlib.sha256(source).digest(), attachment.kind, layout.recipe, salt)
                return self._shelf.get(key, decode)

        return replace(layout, render=render)


def _decoded(layout: Layout, scratch_bytes: int, reserve: Reserve) -> Iterator[Picture]:
    """A small file may be huge until it is resized."""
    reserve(scratch_bytes)
    for picture in layout.render():
        reserve(0)  # stops a long video whose client has left
        yield picture
    reserve(-scratch_bytes)
