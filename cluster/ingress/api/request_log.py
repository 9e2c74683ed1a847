"""Request ids, and a log line for each request. Bodies only under --enable-log-requests."""

import logging
import re
import traceback
import uuid

from fastapi import Request

from tandem.core.errors import short_repr

REQUEST_ID_PATTERN = "[A-Za-z0-9_.:=+/@-]{1,200}"

_FIELD_PATTERN = r"[A-Za-z0-9_.\[\]-]{1,100}"

logger = logging.getLogger("tandem.requests")

# A JSON string that starts as a data URL, or as the bare base64 that some clients send instead.
_MEDIA_STRING = re.compile(rb'"(?:\s{0,20}(?i:data):|(?:[\w+/-]|\\[/nr]|\\u002[Bb]){64})[^"]{16,}+')


def configure_request_log(with_bodies: bool) -> None:
    """Logs to standard error, which Ray keeps in a file for each process."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.DEBUG if with_bodies else logging.INFO)


def get_request_id(request: Request) -> str:
    """Ray Serve gives this header to a request that has none, and copies it to the response."""
    given = request.headers.get("x-request-id", "")
    return given if re.fullmatch(REQUEST_ID_PATTERN, given) else uuid.uuid4().hex


def log_body(request_id: str, data: bytes) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        data = _MEDIA_STRING.sub(
            lambda found: b'"(%d bytes)' % (found.end() - found.start() - 1), data
        )
        logger.debug("request %s has the body %r", request_id, data)


def log_rejection(request_id: str, status: int, field: str | None) -> None:
    """Leaves out the error's message, which may quote the request. The client may have made up the
    field's name too."""
    if field and not re.fullmatch(_FIELD_PATTERN, field):
        field = short_repr(field)
    logger.info("request %s refused with %d%s", request_id, status, f" for {field}" * bool(field))


def log_failure(request_id: str, error: Exception) -> None:
    """A message may quote the request, so no line of the traceback can pass for a record."""
    lines = "".join(traceback.format_exception(error)).removesuffix("\n").split("\n")
    escaped = (line if line.isprintable() else repr(line) for line in lines)
    logger.error("request %s failed:%s", request_id, "".join(f"\n  | {line}" for line in escaped))


def log_response(request_id: str, outcome: str, prompt_tokens: int, output_tokens: int) -> None:
    counts = (prompt_tokens, output_tokens)
    logger.info("request %s %s: %d prompt and %d output tokens", request_id, outcome, *counts)
