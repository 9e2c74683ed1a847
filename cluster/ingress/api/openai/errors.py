"""Errors in OpenAI's form."""

from starlette.responses import JSONResponse

from tandem.cluster.common.errors import ServingError
from tandem.cluster.ingress.api.json_encoding import Json
from tandem.core.errors import RequestError


class UnknownModelError(RequestError):
    """Gives a 404, where any other RequestError gives a 400."""


def error_body(
    status: int, message: str, field: str | None = None, code: str | None = None
) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, kind)
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


def serving_error_body(error: ServingError) -> Json:
    return error_body(error.status, str(error), code=error.code)


def serving_error_response(error: ServingError) -> JSONResponse:
    return JSONResponse(serving_error_body(error), error.status, error.headers)
