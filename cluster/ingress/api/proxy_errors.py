"""OpenAI's form for the errors that Serve's proxies give when no ingress replica answers."""

from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tandem.cluster.common.errors import Unavailable
from tandem.cluster.ingress.api.json_encoding import encode_json
from tandem.cluster.ingress.api.openai.errors import error_body

_MESSAGE = "no ingress replica answered; try again, and see Serve's logs if this lasts"
_BODY = encode_json(error_body(Unavailable.status, _MESSAGE, code="no_ingress"))
_HEADERS = {
    "Content-Type": "application/json",
    "Content-Length": str(len(_BODY)),
    **Unavailable.headers,
}


def haproxy_error_file() -> bytes:
    head = "".join(f"{name}: {value}\r\n" for name, value in _HEADERS.items())
    return f"HTTP/1.1 503 Service Unavailable\r\n{head}\r\n".encode() + _BODY


def middlewares() -> list[Middleware]:
    """Serve calls this in its Python proxy, and behind HAProxy in the ingress replicas too."""
    return [Middleware(ProxyErrors)]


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
            await Response(_BODY, Unavailable.status, _HEADERS)(scope, receive, send)


def _is_plain_503(start: Message) -> bool:
    return start["status"] == 503 and any(
        name == b"content-type" and value.startswith(b"text/plain")
        for name, value in start["headers"]
    )
