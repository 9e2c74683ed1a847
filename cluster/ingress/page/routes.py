"""Serves the live page. It is plain files, and reads the same routes as any other client."""

import html
from pathlib import Path

from fastapi import FastAPI, HTTPException, Response

from tandem.core.errors import short_repr

_STATIC_FOLDER = Path(__file__).with_name("static")
# Not from `mimetypes`, whose answers depend on the machine: a browser refuses a mistyped module.
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to turn any string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # or an upgrade could mix old modules with new ones
}


def add_page(app: FastAPI, metrics_prefix: str) -> None:
    template = (_STATIC_FOLDER / "index.html").read_text(encoding="utf-8")
    index = template.replace("{{metrics_prefix}}", html.escape(metrics_prefix))
    files = {
        path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in _STATIC_FOLDER.iterdir()
        if path.suffix in _MEDIA_TYPES
    }

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return Response(index, media_type="text/html", headers=_HEADERS)

    @app.get("/static/{name}", include_in_schema=False)
    async def static(name: str) -> Response:
        if name not in files:
            raise HTTPException(404, f"the page has no file {short_repr(name)}")
        content, media_type = files[name]
        return Response(content, media_type=media_type, headers=_HEADERS)
