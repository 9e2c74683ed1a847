"""The bytes behind http: and https: URLs. Waiting for them takes no thread."""

import asyncio
import re
from collections.abc import Collection, Sequence

import aiohttp
from yarl import URL

from tandem.core.errors import short_repr
from tandem.core.version import VERSION
from tandem.media.attachment import Attachment, Reserve, Unfit
from tandem.media.urls.local import MAX_FILE_BYTES, too_many_bytes

DEADLINE_SECONDS = 20.0  # for all the URLs of one request
MAX_REDIRECTS = 5
_CONNECTION_BYTES = 1 << 20  # for its buffers; it also bounds the sockets that wait
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": f"tandem/{VERSION}"}


class Downloads:
    """Those of one request."""

    def __init__(self, hosts: Collection[str], reserve: Reserve) -> None:
        self._hosts = hosts
        self._reserve = reserve
        self._left = MAX_FILE_BYTES

    async def fetch(self, attachments: Sequence[Attachment]) -> dict[str, bytes]:
        """By URL. Nothing is asked of any host unless all are allowed."""
        wanted = {str(attachment.source): attachment for attachment in reversed(attachments)}
        for url, attachment in wanted.items():
            with attachment.blamed():
                self._allowed(url, "is at")
        self._reserve(len(wanted) * _CONNECTION_BYTES)
        async with aiohttp.ClientSession(
            headers=_HEADERS, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
        ) as session:
            tasks = [asyncio.create_task(self._in_time(session, a)) for a in wanted.values()]
            try:
                return dict(zip(wanted, await asyncio.gather(*tasks), strict=True))
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _in_time(self, session: aiohttp.ClientSession, attachment: Attachment) -> bytes:
        with attachment.blamed():
            try:
                async with asyncio.timeout(DEADLINE_SECONDS):
                    return await self._follow(session, str(attachment.source))
            except TimeoutError:
                raise Unfit(
                    f"did not arrive within {DEADLINE_SECONDS:g} s; send a data URL"
                ) from None
            except (aiohttp.ClientError, OSError, ValueError) as error:
                # Not its text, which may quote what a host inside the network said.
                raise Unfit(f"could not be fetched ({type(error).__name__})") from None

    async def _follow(self, session: aiohttp.ClientSession, address: str) -> bytes:
        url = self._allowed(address, "is at")
        for _ in range(MAX_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._body(response)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    raise Unfit(f"could not be fetched: its host answered {response.status}")
                target = url.join(_parsed(response.headers["Location"]))
                url = self._allowed(target, "redirects to")
        raise Unfit(f"redirects more than {MAX_REDIRECTS} times")

    async def _body(self, response: aiohttp.ClientResponse) -> bytes:
        if (response.content_length or 0) > self._left:
            raise too_many_bytes()
        data = bytearray()
        async for piece in response.content.iter_any():
            self._left -= len(piece)
            if self._left < 0:
                raise too_many_bytes()
            self._reserve(len(piece))
            data += piece
        return bytes(data)

    def _allowed(self, address: str | URL, verb: str) -> URL:
        """The client gets the very object that was checked, so no second parser can differ."""
        try:
            url = _parsed(address) if isinstance(address, str) else address
            names = {url.host, url.raw_host}
        except ValueError:
            raise Unfit(f"has a URL that is not valid: {short_repr(address)}") from None
        if url.scheme not in ("http", "https") or not url.host:
            raise Unfit(f"{verb} {short_repr(str(url))}, which is no http or https URL with a host")
        if names.isdisjoint(self._hosts):
            raise Unfit(
                f"{verb} the host {short_repr(url.host)}, which is not in --allowed-media-domains; "
                "send a data URL"
            )
        return url


def _parsed(address: str) -> URL:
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
