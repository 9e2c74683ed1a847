"""From the bytes of a request to a JSON object, within limits that keep the event loop free."""

from typing import Any

from fastapi import HTTPException, Request
from pydantic_core import from_json

from tandem.core.errors import RequestError
from tandem.media.attachment import Reserve

MAX_BODY_BYTES = 16 << 20
MAX_MEDIA_BODY_BYTES = 104 << 20  # that, and the most files that a request may have, in base64
# The parser holds the GIL, for a time that grows with these. It has its own limit on nesting.
_MOST_MARKS = {"commas": (b",", 2_000_000), "opening brackets": (b"[{", 500_000)}


async def read_body(request: Request, reserve: Reserve | None = None) -> bytes:
    """A body that may have media gets more room, and asks `reserve` for that part as it comes."""
    most = MAX_MEDIA_BODY_BYTES if reserve else MAX_BODY_BYTES
    declared, data = request.headers.get("content-length", ""), bytearray()
    if not (declared.isdecimal() and int(declared) > most):
        async for piece in request.stream():
            data += piece
            if len(data) > most:
                break
            if reserve and len(data) > MAX_BODY_BYTES:
                reserve(min(len(piece), len(data) - MAX_BODY_BYTES))
        else:
            return bytes(data)
    raise HTTPException(413, f"the body is larger than {most >> 20} MiB")


def check_text_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(
            413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB, not counting its media"
        )


def json_object(data: bytes) -> dict[str, Any]:
    """Null means the same as absent."""
    for name, (marks, most) in _MOST_MARKS.items():
        if len(data) > most and sum(map(data.count, marks)) > most:
            raise HTTPException(413, f"the body has more than {most:,} {name}; send less at a time")
    try:
        fields = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        reason = str(error).replace("recursion limit exceeded", "it is nested more than 200 deep")
        raise RequestError(None, f"the body is not valid JSON: {reason}") from None
    if not isinstance(fields, dict):
        raise RequestError(None, "the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}
