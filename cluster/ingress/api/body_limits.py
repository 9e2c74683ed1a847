"""Parses a request's body, within limits that keep the event loop responsive."""

from typing import Any

from fastapi import HTTPException
from pydantic_core import from_json

from tandem.core.errors import RequestError

MAX_BODY_BYTES = 16 << 20
MAX_MEDIA_BODY_BYTES = 104 << 20  # the above, plus MAX_FILE_BYTES in base64
# The JSON parser holds the GIL, for a time that grows with the number of these characters. It has
# its own limit on nesting.
_MAX_PUNCTUATION = {"commas": (b",", 2_000_000), "opening brackets": (b"[{", 500_000)}


def check_text_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(
            413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB, not counting its media"
        )


def parse_json_object(data: bytes) -> dict[str, Any]:
    """Drops null fields, since null means the same as absent."""
    for name, (characters, limit) in _MAX_PUNCTUATION.items():
        if len(data) > limit and sum(map(data.count, characters)) > limit:
            raise HTTPException(
                413, f"the body has more than {limit:,} {name}; send less at a time"
            )
    try:
        fields = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        reason = str(error).replace("recursion limit exceeded", "it is nested more than 200 deep")
        raise RequestError(None, f"the body is not valid JSON: {reason}") from None
    if not isinstance(fields, dict):
        raise RequestError(None, "the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}
