"""Parses a request's body, within limits on the memory and the time that its values take."""

from fastapi import HTTPException

from tandem.cluster.ingress.api.json_encoding import Json
from tandem.core.errors import RequestError
from tandem.core.json_types import parse_json

# Collecting and freeing the values holds the GIL, for a time that grows with these.
_MAX_PUNCTUATION = {"commas": (b",", 2_000_000), "opening brackets": (b"[{", 500_000)}


def parse_json_object(data: bytes) -> Json:
    """Drops null fields, since null means the same as absent."""
    for name, (characters, limit) in _MAX_PUNCTUATION.items():
        if len(data) > limit and sum(data.count(character) for character in characters) > limit:
            raise HTTPException(
                413, f"the body has more than {limit:,} {name}; send less at a time"
            )
    try:
        fields = parse_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise RequestError(None, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError(None, "the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}
