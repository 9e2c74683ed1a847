"""The sizes that a request's body may have."""

from fastapi import HTTPException

MAX_BODY_BYTES = 16 << 20
MAX_MEDIA_BODY_BYTES = 104 << 20  # the above, plus MAX_FILE_BYTES in base64


def check_text_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(
            413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB, not counting its media"
        )
