"""OpenAI's form for the errors that Serve's proxies give without an ingress replica."""

from http import HTTPStatus

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tandem.cluster.common.errors import Unavailable
from tandem.cluster.ingress.api.json_encoding import encode_json
from tandem.cluster.ingress.api.openai.errors import error_body

_MESSAGE = "no ingress replica answered; try again, and see Serve's logs if this lasts"
_CODE = "no_ingress"


def raw_error_response(
    status: int, message: str, code: str | None = None, headers: dict[str, str] | None = None
) -> bytes:
    """For a proxy to write to a connection that it then closes."""
    body = encode_json(error_body(status, message, code=code))
    own = {"Content-Type": "application/json", "Content-Length": len(body), "Connection": "close"}
    head = "".join(f"{name}: {value}\r\n" for name, value in (own | (headers or {})).items())
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{head}\r\n".encode() + body


def no_ingress_response() -> bytes:
    return raw_error_response(Unavailable.status, _MESSAGE, _CODE, Unavailable.headers)


class ProxyErrors:
    """The Python proxy gives a plain-text 503 if the ingress cannot start. If a replica dies before
    it answers, the proxy sends nothing, of which uvicorn would make a plain-text 500."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].startswith("/-/"):  # Serve's own routes
            await self._app(scope, receive, send)
            return
        is_answered = False

        async def forward(message: Message) -> None:
            nonlocal is_answered
            if message["type"] == "http.response.start":
                is_answered = not _is_plain_503(message)
            if is_answered:
                await send(message)

        await self._app(scope, receive, forward)
        if not is_answered:
            body = error_body(Unavailable.status, _MESSAGE, code=_CODE)
            await JSONResponse(body, Unavailable.status, Unavailable.headers)(scope, receive, send)


def _is_plain_503(start: Message) -> bool:
    return start["status"] == 503 and any(
        name == b"content-type" and value.startswith(b"text/plain")
        for name, value in start["headers"]
    )
