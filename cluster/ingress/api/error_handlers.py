"""Turns the exceptions that routes raise into error responses, and logs them."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tandem.cluster.common.errors import ServingError
from tandem.cluster.ingress.api.openai.errors import (
    UnknownModelError,
    error_body,
    serving_error_response,
)
from tandem.cluster.ingress.api.request_log import get_request_id, log_rejection
from tandem.core.errors import RequestError


def add_error_handlers(app: FastAPI) -> None:
    for error_type in (RequestError, ServingError, HTTPException, ClientDisconnect):
        app.add_exception_handler(error_type, _handle_error)


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case UnknownModelError():
            body = error_body(404, str(error), error.field, "model_not_found")
            response = JSONResponse(body, 404)
        case RequestError():
            response = JSONResponse(error_body(400, str(error), error.field), 400)
        case HTTPException(status_code=status):
            response = JSONResponse(error_body(status, error.detail), status, error.headers)
        case ServingError():
            response = serving_error_response(error)
        case _:  # ClientDisconnect
            response = JSONResponse(error_body(400, "the body did not arrive whole"), 400)
    log_rejection(get_request_id(request), response.status_code, getattr(error, "field", None))
    return response
