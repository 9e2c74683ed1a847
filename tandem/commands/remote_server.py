"""A server as a command sees it: its address, its key, and its faults in plain words."""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

import aiohttp

from tandem.commands.server_flags import DEFAULT_URL
from tandem.commands.terminal import printable
from tandem.core.errors import TandemError, short_repr

# ValueError is how aiohttp and its resolver refuse some host names.
NETWORK_FAULTS = (aiohttp.ClientError, OSError, ValueError)
_ANSWER_SECONDS = 15
_MOST_BYTES = 16 << 20
_ROUTE = re.compile(r"/(chat/completions|completions|models|cluster)$")


@dataclass(frozen=True)
class Remote:
    root: str
    api: str  # what comes before /models
    key: str | None = field(repr=False)

    @classmethod
    def at(cls, url: str, key: str | None) -> Self:
        url, key = url.strip(), (key or "").strip()
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_usable = parts.scheme in ("http", "https") and parts.port != 0
        except ValueError:
            is_usable = False
        if is_usable and ("@" in parts.netloc or parts.query):
            raise TandemError("the URL may not have a password or a query; give a key by --api-key")
        # A resolver would take a bare port number for an IP address.
        if not is_usable or not re.fullmatch(r"\S*[^\d\s]\S*", parts.hostname or ""):
            raise TandemError(
                f"{short_repr(url)} is not a server's URL; give one like {DEFAULT_URL}"
            )
        if not (key.isascii() and key.isprintable()):
            raise TandemError("the API key has characters that HTTP cannot send; copy it again")
        path = _ROUTE.sub("", parts.path.rstrip("/"))
        base = f"{parts.scheme}://{parts.netloc}{path}"
        api = base if re.search(r"/v\d", path) else f"{base}/v1"
        return cls(base.removesuffix("/v1"), api, key or None)

    def session(self) -> aiohttp.ClientSession:
        # Idle connections go before a server's usual 5 s, or a request could race their closing.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        return aiohttp.ClientSession(connector=connector, headers=headers)

    async def get(self, url: str) -> tuple[int, bytes]:
        """Raises if there is no answer, or if the key is refused."""
        limit = aiohttp.ClientTimeout(_ANSWER_SECONDS)
        try:
            async with (
                self.session() as session,
                session.get(url, timeout=limit, allow_redirects=False) as response,
            ):
                status, body = response.status, await read_body(response)
        except NETWORK_FAULTS as error:
            raise self.unreachable(network_fault(error)) from None
        if status in (401, 403):
            raise self.key_refused()
        return status, body

    def unreachable(self, reason: str) -> TandemError:
        advice = "check the URL, and that the server runs"
        return TandemError(f"no answer from {self.root} ({reason}); {advice}")

    def key_refused(self) -> TandemError:
        fault = "refused the API key; give the right" if self.key else "needs an API key; give"
        return TandemError(f"{self.root} {fault} one by --api-key or TANDEM_API_KEY")


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    """Bounded, since a wrong URL may lead to a download."""
    body = bytearray()
    while len(body) < _MOST_BYTES and (part := await response.content.readany()):
        body += part
    return bytes(body)


def network_fault(error: Exception) -> str:
    match error:
        case TimeoutError():
            return "timed out"
        case aiohttp.ClientPayloadError() | aiohttp.ServerDisconnectedError():
            return "the server closed the connection early"
        case aiohttp.ClientResponseError():
            return "the answer is not HTTP"
        case aiohttp.ClientSSLError():
            return printable(f"TLS failed: {error.os_error}")
        case OSError(errno=int(number)) if number > 0:
            return os.strerror(number)
        case OSError(strerror=str(reason)):
            return printable(reason)
    return printable(str(error)) or type(error).__name__


def error_message(body: bytes) -> str:
    """Servers nest the message of an error in several ways."""
    try:
        content = json.loads(body)
    except (ValueError, RecursionError):
        content = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(content, dict) and content.get(key):
            content = content[key]
    return printable(str(content))
