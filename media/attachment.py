"""An image or a video as a message names it, and what a prompt makes of it."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from PIL.Image import Image

from tandem.core.errors import RequestError
from tandem.core.pictures import Picture

Kind = Literal["image", "video"]
# Is told of bytes of memory before they are taken, or, below zero, that they are free again. It
# raises if there is no room, or if nobody waits for the work any more.
Reserve = Callable[[int], None]


class Unfit(Exception):
    """Why an attachment cannot be used, as the rest of a sentence about it."""


@dataclass(frozen=True)
class Attachment:
    kind: Kind
    source: str | Image = field(repr=False)  # a URL, unless the caller is in this process
    place: str = "messages"

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Unfit as fault:
            raise RequestError("messages", f"the {self.kind} at {self.place} {fault}") from None


@dataclass(frozen=True)
class Layout:
    """How one attachment will stand in a prompt. It follows from the file's header alone."""

    text: str  # with one placeholder token for each run
    runs: tuple[int, ...]  # how many tokens each of those becomes; pictures fill them in order
    pixel_bytes: int
    recipe: Hashable  # all that the pixels depend on, but for the file
    render: Callable[[], Iterable[Picture]]  # the slow part

    @property
    def tokens(self) -> int:
        return sum(self.runs)
