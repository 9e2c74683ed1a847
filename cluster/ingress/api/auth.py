"""API keys: the one for all routes, and the one for administrative routes."""

import base64
import hmac
import ipaddress
from contextlib import suppress
from dataclasses import dataclass

from fastapi import FastAPI, HTTPException, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tandem.cluster.ingress.api.openai.errors import error_body
from tandem.cluster.ingress.api.request_log import get_request_id, log_rejection
from tandem.core.config import ServeConfig

OPEN_PATHS = ("/health", "/metrics")


@dataclass(frozen=True)
class ApiKeyMiddleware:
    """Accepts either key. As middleware, it also covers paths that have no route."""

    app: ASGIApp
    config: ServeConfig

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, keys = self.app, (self.config.api_key, self.config.admin_api_key)
        needs_key = scope["type"] == "http" and scope["path"] not in OPEN_PATHS
        if needs_key and not any(_has_key(Request(scope), key) for key in keys):
            log_rejection(get_request_id(Request(scope)), 401, None)
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            body = error_body(401, message, code="invalid_api_key")
            is_browser = "text/html" in Request(scope).headers.get("accept", "")
            challenge = 'Basic realm="Tandem"' if is_browser else "Bearer"
            app = JSONResponse(body, 401, {"WWW-Authenticate": challenge})
        await app(scope, receive, send)


def add_access_checks(app: FastAPI, config: ServeConfig) -> None:
    if config.api_key:
        app.add_middleware(ApiKeyMiddleware, config)


def require_admin(config: ServeConfig, request: Request) -> None:
    if config.admin_api_key and not _has_key(request, config.admin_api_key):
        raise HTTPException(403, "this route needs the key of --admin-api-key")
    if not config.admin_api_key and not is_loopback(config.host):
        raise HTTPException(
            403, "this route is off: the server listens beyond loopback and has no --admin-api-key"
        )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _has_key(request: Request, key: str | None) -> bool:
    return key is not None and hmac.compare_digest(_extract_key(request), key.encode())


def _extract_key(request: Request) -> bytes:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode()
    # A browser sends the key as a Basic password, even with another site's form (CSRF). No form can
    # send JSON, so a POST must be JSON.
    is_json = request.headers.get("content-type", "").startswith("application/json")
    if scheme.lower() == "basic" and (request.method == "GET" or is_json):
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return b""
