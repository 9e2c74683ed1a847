"""Reads request bodies, within a deadline for each and a memory budget for all."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from fastapi import HTTPException, Request
from starlette.types import Message, Receive

from tandem.cluster.common.errors import Overloaded
from tandem.cluster.ingress.api.body_limits import MAX_BODY_BYTES, MAX_MEDIA_BODY_BYTES
from tandem.cluster.ingress.api.memory_budget import MemoryBudget
from tandem.media.attachment import ReserveMemory

MAX_PAUSE_SECONDS = 20.0
MIN_BYTES_PER_SECOND = 1024
MAX_UPLOADS = 4096  # even an empty one takes some 50 kB, mostly Serve's
# Of each body, so that an ordinary request has room whatever the others hold.
_UNCOUNTED_BYTES = 32 << 10


@dataclass(eq=False)
class _Upload:
    """A body that is still arriving."""

    reserve: ReserveMemory
    deadline: asyncio.Timeout
    began: float
    data: bytearray = field(default_factory=bytearray)
    reserved: int = 0
    refusal: Overloaded | None = None


class BodyReader:
    """Serve takes a body from its socket as fast as it comes, so an upload cannot be made to wait.
    When there is no room, one is refused: not the newest, or stalled ones would keep all out."""

    def __init__(self, capacity: int, takes_any_body: bool = False) -> None:
        """`takes_any_body` is for a reader that cannot tell which may have media."""
        self._takes_any_body = takes_any_body
        self._budget = MemoryBudget(capacity, "request bodies", "--max-body-memory")
        self._uploads: dict[_Upload, None] = {}  # the oldest first

    @asynccontextmanager
    async def reading(
        self, request: Request, reserve_media: ReserveMemory | None = None
    ) -> AsyncIterator[bytes]:
        """Yields the body, which counts towards the budget until the block ends.

        With `reserve_media` it may have media, and a higher limit; the excess is reserved there.
        """
        with self._budget.reservation() as reserve:
            upload = _Upload(reserve, asyncio.timeout(MAX_PAUSE_SECONDS), time.monotonic())
            if len(self._uploads) >= MAX_UPLOADS:
                reason = f"{MAX_UPLOADS:,} bodies are arriving, and this one has taken the longest"
                self._refuse(next(iter(self._uploads)), Overloaded(f"{reason}; try again later"))
            self._uploads[upload] = None
            try:
                async with upload.deadline:
                    await self._receive(request, upload, reserve_media)
                data = bytes(upload.data)
            except TimeoutError:
                raise upload.refusal or _too_slow(len(upload.data)) from None
            finally:
                self._uploads.pop(upload, None)
                upload.data.clear()  # an error's traceback would keep it until a full collection
            yield data

    async def _receive(
        self, request: Request, upload: _Upload, reserve_media: ReserveMemory | None
    ) -> None:
        limit = MAX_MEDIA_BODY_BYTES if reserve_media or self._takes_any_body else MAX_BODY_BYTES
        declared = request.headers.get("content-length", "")
        _check_size(int(declared) if declared.isdecimal() else 0, limit)
        async for piece in request.stream():
            if upload.refusal:  # this piece came before the wake-up
                raise TimeoutError
            size = len(upload.data) + len(piece)
            _check_size(size, limit)
            if reserve_media and size > MAX_BODY_BYTES:
                reserve_media(min(len(piece), size - MAX_BODY_BYTES))
                size = MAX_BODY_BYTES
            self._make_room(upload, size - _UNCOUNTED_BYTES)
            upload.data += piece
            if not upload.deadline.expired():
                earned = (upload.deadline.when() or 0) + len(piece) / MIN_BYTES_PER_SECOND
                latest = asyncio.get_running_loop().time() + MAX_PAUSE_SECONDS
                upload.deadline.reschedule(min(earned, latest))

    def _make_room(self, upload: _Upload, size: int) -> None:
        """Refuses the uploads that have held the most for the longest, perhaps this one."""
        while size > upload.reserved:
            try:
                upload.reserve(size - upload.reserved)
                upload.reserved = size
            except Overloaded as refusal:
                now = time.monotonic()
                worst = max(self._uploads, key=lambda each: each.reserved * (now - each.began))
                if worst is upload or not worst.reserved:
                    raise
                self._refuse(worst, Overloaded(*refusal.args))

    def _refuse(self, upload: _Upload, refusal: Overloaded) -> None:
        """Frees its memory at once, and wakes its task."""
        del self._uploads[upload]
        upload.reserve(-upload.reserved)
        upload.data.clear()
        upload.refusal = refusal
        if not upload.deadline.expired():
            upload.deadline.reschedule(0)


def replay_body(body: bytes, receive: Receive) -> Receive:
    """For an app behind a middleware that has read the body."""
    unsent: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive_again() -> Message:
        return unsent.pop() if unsent else await receive()

    return receive_again


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"the body is larger than {limit >> 20} MiB")


def _too_slow(size: int) -> HTTPException:
    message = (
        f"the body stopped after {size:,} bytes; it may pause for {MAX_PAUSE_SECONDS:g} s at most, "
        f"and must average {MIN_BYTES_PER_SECOND:,} bytes a second"
    )
    return HTTPException(408, message, {"Connection": "close"})
