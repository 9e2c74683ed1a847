"""An error as a client gets it, before a dialect gives it a form."""

from collections.abc import Mapping
from typing import NamedTuple

from starlette.exceptions import HTTPException

from tandem.cluster.common.errors import ServingError, UnknownModelError
from tandem.core.errors import ContextLengthError, RequestError

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"


class UnknownPreviousResponseError(RequestError):
    pass


_STATUS_AND_CODE: dict[type[RequestError], tuple[int, str]] = {
    ContextLengthError: (400, CONTEXT_LENGTH_EXCEEDED),
    UnknownModelError: (404, "model_not_found"),
    UnknownPreviousResponseError: (400, "previous_response_not_found"),
}


class ApiError(NamedTuple):
    status: int
    message: str
    field: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case RequestError():
                status, code = _STATUS_AND_CODE.get(type(error), (400, None))
                return cls(status, error.message, error.field, code)
            case HTTPException():
                return cls(error.status_code, error.detail, headers=error.headers)
            case ServingError():
                return cls(error.status, str(error), None, error.code, error.headers)
            case _:  # ClientDisconnect
                return cls(400, "the body did not arrive whole")
