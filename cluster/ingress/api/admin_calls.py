"""What the routes that give the controller an order share: strict parameters, and its answer."""

from typing import Annotated, TypeVar

from fastapi import Request
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from tandem.cluster.common.messages import Refusal
from tandem.cluster.ingress.api.body_parsing import parse_json_object
from tandem.cluster.ingress.api.body_reader import BodyReader
from tandem.cluster.ingress.api.json_encoding import Json
from tandem.core.errors import RequestError, first_validation_error

Result = TypeVar("Result")

_BODY_MEMORY = 1 << 20  # apart from the users' bodies, which so cannot keep a trainer out


def _require_printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it is not printable")
    return text


PathText = Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(_require_printable)]


class Strict(BaseModel):
    """If a misspelt name were ignored, a loop would go on with its old weights and not know."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


ModelT = TypeVar("ModelT", bound=Strict)


class AdminBodyReader:
    def __init__(self) -> None:
        self._reader = BodyReader(_BODY_MEMORY)

    async def read(self, request: Request) -> Json:
        """No body counts as an empty object."""
        async with self._reader.reading(request) as data:
            return parse_json_object(data) if data.strip() else {}


def parse(model: type[ModelT], fields: Json) -> ModelT:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        field, reason = first_validation_error(error)
        if field not in model.model_fields:
            reason += f" here; these are: {', '.join(model.model_fields)}"
        raise RequestError(field, f"{field} {reason}") from None


def openapi_extra(query: type[Strict] = Strict, body: type[Strict] | None = None) -> Json:
    schemas = query.model_json_schema()["properties"]
    extra: Json = {
        "parameters": [{"name": n, "in": "query", "schema": s} for n, s in schemas.items()]
    }
    if body:
        content = {"application/json": {"schema": body.model_json_schema()}}
        is_required = any(field.is_required() for field in body.model_fields.values())
        extra["requestBody"] = {"content": content, "required": is_required}
    return extra


def result_of(outcome: Result | Refusal) -> Result:
    """The controller returns its errors as values. Raised here, they get their own status."""
    if isinstance(outcome, Refusal):
        raise outcome
    return outcome
