"""An image or a video in a message, and the layout of its tokens in the prompt."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from PIL.Image import Image

from tandem.core.errors import RequestError
from tandem.core.pictures import Picture

Modality = Literal["image", "video"]
# Called with a number of bytes before they are allocated, and with a negative one once they are
# freed. It raises if the memory budget is spent, or if the client has gone.
ReserveMemory = Callable[[int], None]


class MediaError(Exception):
    """Why an attachment cannot be used. The text continues "the image at LOCATION ..."."""


@dataclass(frozen=True)
class Attachment:
    modality: Modality
    source: str | Image = field(repr=False)  # a URL, unless the caller is in this process
    location: str = "messages"

    @contextmanager
    def as_request_error(self) -> Iterator[None]:
        """Turns a MediaError into a RequestError that names this attachment."""
        try:
            yield
        except MediaError as error:
            raise RequestError(
                "messages", f"the {self.modality} at {self.location} {error}"
            ) from None


@dataclass(frozen=True)
class MediaLayout:
    """The tokens that one attachment takes in a prompt, known from the file's header alone."""

    text: str  # with one placeholder token for each run
    run_lengths: tuple[int, ...]  # the tokens that each placeholder expands to; pictures fill them
    pixel_bytes: int
    cache_key: Hashable  # everything but the file that the pixels depend on
    decode: Callable[[], Iterable[Picture]]  # decodes and resizes, which is the slow part

    @property
    def num_tokens(self) -> int:
        return sum(self.run_lengths)
