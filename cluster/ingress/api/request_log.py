"""Request ids, and the log's line for each request. Users' text stays out unless asked for."""

import logging
import re
import uuid

from fastapi import Request

from tandem.cluster.ingress.api.openai.protocol import REQUEST_ID
from tandem.cluster.ingress.api.openai.response_builder import Reply

logger = logging.getLogger("tandem.requests")

# A JSON string that starts as a data URL, or as the bare base64 that some clients send instead.
_MEDIA = re.compile(rb'"(?:\s{0,20}(?i:data):|(?:[\w+/-]|\\[/nr]|\\u002[Bb]){64})[^"]{16,}+')


def configure_request_log(with_bodies: bool) -> None:
    """Ray keeps each process's standard error in a file."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.DEBUG if with_bodies else logging.INFO)


def request_id(request: Request) -> str:
    """Ray Serve gives this header to a request that has none, and copies it to the response."""
    given = request.headers.get("x-request-id", "")
    return given if re.fullmatch(REQUEST_ID, given) else uuid.uuid4().hex


def log_body(request_id: str, data: bytes) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        data = _MEDIA.sub(lambda found: b'"(%d bytes)' % (found.end() - found.start() - 1), data)
        logger.debug("request %s has the body %r", request_id, data)


def log_refusal(request_id: str, status: int, field: str | None) -> None:
    """Not the message, which may quote the request."""
    logger.info("request %s refused with %d%s", request_id, status, f" for {field}" * bool(field))


def log_reply(reply: Reply, outcome: str) -> None:
    usage = reply.usage()
    counts = (usage["prompt_tokens"], usage["completion_tokens"])
    logger.info("request %s %s: %d prompt and %d output tokens", reply.id, outcome, *counts)
