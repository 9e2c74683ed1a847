"""The server that a command calls: its URL, its API key, and messages for its errors."""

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
NETWORK_ERRORS = (aiohttp.ClientError, OSError, ValueError)
_TIMEOUT_SECONDS = 15
_MAX_BODY_BYTES = 16 << 20
_ROUTE = re.compile(r"/(chat/completions|completions|models|cluster)$")


@dataclass(frozen=True)
class RemoteServer:
    root: str  # what comes before /cluster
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
        # Servers often close idle connections at 5 s. Drop ours sooner, or a request could race.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        return aiohttp.ClientSession(connector=connector, headers=headers)

    async def get(self, url: str) -> tuple[int, bytes]:
        """Raises if there is no answer, or if the key is refused."""
        limit = aiohttp.ClientTimeout(_TIMEOUT_SECONDS)
        try:
            async with (
                self.session() as session,
                session.get(url, timeout=limit, allow_redirects=False) as response,
            ):
                status, body = response.status, await read_body(response)
        except NETWORK_ERRORS as error:
            raise self.unreachable_error(describe_network_error(error)) from None
        if status in (401, 403):
            raise self.auth_error()
        return status, body

    def unreachable_error(self, reason: str) -> TandemError:
        advice = "check the URL, and that the server runs"
        return TandemError(f"no answer from {self.root} ({reason}); {advice}")

    def auth_error(self) -> TandemError:
        problem = "refused the API key; give the right" if self.key else "needs an API key; give"
        return TandemError(f"{self.root} {problem} one by --api-key or TANDEM_API_KEY")


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    """Stops at a size limit, since a wrong URL may lead to a large download."""
    body = bytearray()
    while len(body) < _MAX_BODY_BYTES and (part := await response.content.readany()):
        body += part
    return bytes(body)


def describe_network_error(error: Exception) -> str:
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


def extract_error_message(body: bytes) -> str:
    """Servers nest the message of an error in several ways."""
    try:
        content = json.loads(body)
    except (ValueError, RecursionError):
        content = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(content, dict) and content.get(key):
            content = content[key]
    return printable(str(content))
