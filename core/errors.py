"""Errors whose message is written for the user, and needs no traceback."""

import os

from pydantic import ValidationError


class TandemError(Exception):
    """Something that the user can put right: a setting, a model file, a missing tool."""


class RequestError(TandemError, ValueError):
    """One request cannot be served. `field` names the part of it that is wrong."""

    def __init__(self, field: str | None, message: str) -> None:
        super().__init__(field, message)
        self.field = field
        self.message = message

    def __str__(self) -> str:
        return self.message


def short_repr(value: object, limit: int = 60) -> str:
    """A value as it should appear in a message: quoted, on one line and not too long."""
    text = repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
    return text if len(text) <= limit else text[:limit] + "..."


def format_gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"


def first_validation_error(error: ValidationError) -> tuple[str, str]:
    """The top-level field of the first error, and what is wrong with it."""
    first = error.errors()[0]
    field = str(first["loc"][0]) if first["loc"] else ""
    if first["type"] == "missing":
        inner = f"needs {first['loc'][-1]!r}"
        return field, "is required" if len(first["loc"]) == 1 else inner
    if first["type"] == "extra_forbidden":
        inner = f"does not support {short_repr(first['loc'][-1])}"
        return field, "is not a known setting" if len(first["loc"]) == 1 else inner
    reason = first["msg"].removeprefix("Value error, ")
    return field, f"is invalid: {reason[0].lower()}{reason[1:]}; got {short_repr(first['input'])}"
