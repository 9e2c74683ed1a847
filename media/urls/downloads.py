"""Downloads http: and https: URLs, asynchronously and only from allowed hosts."""

import asyncio
import re
from collections.abc import Collection, Sequence

import aiohttp
from yarl import URL

from tandem.core.errors import short_repr
from tandem.core.version import VERSION
from tandem.media.attachment import Attachment, MediaError, ReserveMemory
from tandem.media.urls.local import MAX_FILE_BYTES, too_large_error

DEADLINE_SECONDS = 20.0  # for all the URLs of one request
MAX_REDIRECTS = 5
_CONNECTION_BYTES = 1 << 20  # reserved for each connection's buffers; also bounds open sockets
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": f"tandem/{VERSION}"}


class Downloader:
    """Downloads the files of one request, which share a deadline and a size limit."""

    def __init__(self, allowed_hosts: Collection[str], reserve: ReserveMemory) -> None:
        self._allowed_hosts = allowed_hosts
        self._reserve = reserve
        self._bytes_left = MAX_FILE_BYTES

    async def fetch(self, attachments: Sequence[Attachment]) -> dict[str, bytes]:
        """The files by URL. No host is contacted unless all are allowed."""
        by_url = {str(attachment.source): attachment for attachment in reversed(attachments)}
        for url, attachment in by_url.items():
            with attachment.as_request_error():
                self._check_url(url, "is at")
        self._reserve(len(by_url) * _CONNECTION_BYTES)
        async with aiohttp.ClientSession(
            headers=_HEADERS, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
        ) as session:
            tasks = [
                asyncio.create_task(self._fetch_with_deadline(session, a)) for a in by_url.values()
            ]
            try:
                return dict(zip(by_url, await asyncio.gather(*tasks), strict=True))
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _fetch_with_deadline(
        self, session: aiohttp.ClientSession, attachment: Attachment
    ) -> bytes:
        with attachment.as_request_error():
            try:
                async with asyncio.timeout(DEADLINE_SECONDS):
                    return await self._follow_redirects(session, str(attachment.source))
            except TimeoutError:
                raise MediaError(
                    f"did not arrive within {DEADLINE_SECONDS:g} s; send a data URL"
                ) from None
            except (aiohttp.ClientError, OSError, ValueError) as error:
                # Only the error's type: its text may quote a host inside the network.
                raise MediaError(f"could not be fetched ({type(error).__name__})") from None

    async def _follow_redirects(self, session: aiohttp.ClientSession, address: str) -> bytes:
        url = self._check_url(address, "is at")
        for _ in range(MAX_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._read_body(response)
                if response.status not in _REDIRECT_STATUSES or "Location" not in response.headers:
                    raise MediaError(f"could not be fetched: its host answered {response.status}")
                target = url.join(_parse_url(response.headers["Location"]))
                url = self._check_url(target, "redirects to")
        raise MediaError(f"redirects more than {MAX_REDIRECTS} times")

    async def _read_body(self, response: aiohttp.ClientResponse) -> bytes:
        if (response.content_length or 0) > self._bytes_left:
            raise too_large_error()
        data = bytearray()
        async for piece in response.content.iter_any():
            self._bytes_left -= len(piece)
            if self._bytes_left < 0:
                raise too_large_error()
            self._reserve(len(piece))
            data += piece
        return bytes(data)

    def _check_url(self, address: str | URL, verb: str) -> URL:
        """Returns the URL object for the client to use, so that no second parser can disagree."""
        try:
            url = _parse_url(address) if isinstance(address, str) else address
            names = {url.host, url.raw_host}
        except ValueError:
            raise MediaError(f"has a URL that is not valid: {short_repr(address)}") from None
        if url.scheme not in ("http", "https") or not url.host:
            raise MediaError(
                f"{verb} {short_repr(str(url))}, which is no http or https URL with a host"
            )
        if names.isdisjoint(self._allowed_hosts):
            raise MediaError(
                f"{verb} the host {short_repr(url.host)}, which is not in --allowed-media-domains; "
                "send a data URL"
            )
        return url


def _parse_url(address: str) -> URL:
    """Leaves the escapes of the path and the query as they are, since a signature covers them."""
    url = URL(address := address.strip())
    if not re.fullmatch("[!-~]+", address):
        return url
    exact = URL(address, encoded=True)
    return URL.build(
        scheme=url.scheme,
        authority=url.raw_authority,
        path=exact.raw_path,
        query_string=exact.raw_query_string,
        encoded=True,
    )
