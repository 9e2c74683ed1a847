"""Reads data: and file: URLs, which need no network."""

import binascii
import os
import re
import stat
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from tandem.core.errors import short_repr
from tandem.media.attachment import MediaError

MAX_FILE_BYTES = 64 << 20  # of all the files of one request
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_BASE64_CHUNK = 1 << 20  # characters decoded at a time, since decoding holds the GIL


def url_scheme(url: str) -> str:
    found = re.match(r"\s{0,20}([A-Za-z]{1,20}):", url)
    return found[1].lower() if found else ""


def too_large_error() -> MediaError:
    return MediaError(
        f"is too large: the files of one request may have {MAX_FILE_BYTES >> 20} MiB in all"
    )


def read_data_url(url: str, limit: int) -> bytes:
    """Ignores the URL's media type, since clients often get it wrong. `limit` is in bytes."""
    head, comma, payload = url.encode(errors="replace").partition(b",")
    if not comma or not head.rstrip().lower().endswith(b";base64"):
        raise MediaError("needs a data URL of the form data:TYPE;base64,DATA")
    # Of the escapes, only these can be a part of base64.
    for character in b"+/=\r\n " if b"%" in payload else ():
        for escape in (b"%%%02X" % character, b"%%%02x" % character):
            payload = payload.replace(escape, unquote_to_bytes(escape))
    digits = payload.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    if len(digits) * 3 // 4 > limit:
        raise too_large_error()
    pieces = (
        digits[start : start + _BASE64_CHUNK] for start in range(0, len(digits), _BASE64_CHUNK)
    )
    try:
        return b"".join(
            binascii.a2b_base64(piece + b"=" * (-len(piece) % 4), strict_mode=True)
            for piece in pieces
        )
    except binascii.Error:
        raise MediaError(
            f"has data that is not valid base64: {short_repr(payload[:60], 40)}"
        ) from None


def read_file_url(url: str, root: Path | None, limit: int) -> bytes:
    """The error for a path outside `root` does not reveal whether the file exists."""
    if root is None:
        raise MediaError("is a local file, which needs --allowed-local-media-path; send a data URL")
    try:
        parts, root = urlsplit(url.strip()), Path(os.path.realpath(root))
        path = Path(os.path.realpath(unquote(parts.path)))
        is_local = parts.netloc in ("", "localhost") and parts.path.startswith("/")
        if not is_local or not path.is_relative_to(root):
            raise MediaError(f"is not under --allowed-local-media-path; got {short_repr(url)}")
        descriptor = _open_below(root, path.relative_to(root).parts)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise MediaError(f"is not a regular file; got {short_repr(url)}")
            with open(descriptor, "rb", closefd=False) as file:
                data = file.read(limit + 1)
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "not a valid path"
        raise MediaError(f"cannot be read ({reason}); got {short_repr(url)}") from None
    if len(data) > limit:
        raise too_large_error()
    return data


def _open_below(root: Path, names: tuple[str, ...]) -> int:
    """Opens a path under `root` without following symlinks, or waiting for a FIFO's writer.

    The path was resolved before, so a symlink in it now was made after the check.
    """
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    for name in names:
        parent = descriptor
        try:
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor
