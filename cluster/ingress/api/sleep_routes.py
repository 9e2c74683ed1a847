"""Sleep and wake-up routes, with which a training loop borrows the GPUs and swaps weights."""

from typing import Annotated, Literal, TypeVar

from fastapi import FastAPI, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tandem.cluster.common.controller_client import ControllerClient
from tandem.cluster.common.errors import Unavailable
from tandem.cluster.common.messages import SleepOutcome, SleepState
from tandem.cluster.ingress.api.auth import require_admin
from tandem.cluster.ingress.api.body_parsing import parse_json_object
from tandem.cluster.ingress.api.body_reader import BodyReader
from tandem.cluster.ingress.api.json_encoding import Json
from tandem.cluster.ingress.cluster_client import ClusterClient
from tandem.core.config import ServeConfig
from tandem.core.errors import RequestError, first_validation_error, short_repr

Seconds = Annotated[float, Field(ge=0, le=86400)]

_BODY_MEMORY = 1 << 20  # apart from the users' bodies, which so cannot keep a trainer out


class _Strict(BaseModel):
    """If a misspelt name were ignored, a loop would go on with its old weights and not know."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SleepQuery(_Strict):
    level: Literal["1", "2"] = Field(default="2", description="Both free weights and KV.")
    mode: Literal["wait", "abort"] = Field(default="wait", description="For running requests.")
    timeout: Seconds = Field(default=60, description="The longest wait for them, in seconds.")


class WakeUpQuery(_Strict):
    tags: Literal["weights", "kv_cache", "scheduling"] | None = Field(
        default=None, description="Any of them wakes everything."
    )
    timeout: Seconds = Field(default=600, description="The longest wait for actors, in seconds.")


class WakeUpBody(_Strict):
    model_path: str | None = Field(
        default=None,
        min_length=1,
        max_length=1024,
        description="A folder or a Hugging Face name. Default: the last that worked.",
    )


ModelT = TypeVar("ModelT", bound=_Strict)


class SleepRoutes:
    def __init__(
        self, config: ServeConfig, cluster_client: ClusterClient, controller: ControllerClient
    ) -> None:
        self._config = config
        self._cluster_client = cluster_client
        self._controller = controller
        self._body_reader = BodyReader(_BODY_MEMORY)

    def add_to(self, app: FastAPI) -> None:
        body = {"content": {"application/json": {"schema": WakeUpBody.model_json_schema()}}}
        wake_up_extra = _openapi_parameters(WakeUpQuery) | {"requestBody": body}
        app.post("/sleep", openapi_extra=_openapi_parameters(SleepQuery))(self.sleep)
        app.post("/wake_up", openapi_extra=wake_up_extra)(self.wake_up)
        app.get("/is_sleeping")(self.is_sleeping)

    async def sleep(self, request: Request) -> Json:
        """Frees weights and KV. Requests get 503 until /wake_up. Administrative."""
        require_admin(self._config, request)
        query = _parse(SleepQuery, dict(request.query_params))
        if name := next(iter(await self._read_optional_body(request)), None):
            raise RequestError(name, f"/sleep takes only query parameters; got {short_repr(name)}")
        seconds = query.timeout * (query.mode == "wait")
        return _describe_outcome(await self._controller.sleep(seconds))

    async def wake_up(self, request: Request) -> Json:
        """Loads the weights again, or new ones, and returns once they serve. Administrative."""
        require_admin(self._config, request)
        query = _parse(WakeUpQuery, dict(request.query_params))
        path = _parse(WakeUpBody, await self._read_optional_body(request)).model_path
        if path and not path.isprintable():
            raise RequestError("model_path", f"model_path is not printable; got {short_repr(path)}")
        return _describe_outcome(await self._controller.wake_up(path, query.timeout))

    async def is_sleeping(self) -> Json:
        """True from the start of /sleep to the end of /wake_up."""
        if self._cluster_client.sleep_state is None:
            raise Unavailable("this ingress replica has not heard from the controller yet")
        return {"is_sleeping": self._cluster_client.sleep_state.name != "awake"}

    async def _read_optional_body(self, request: Request) -> Json:
        async with self._body_reader.reading(request) as data:
            return parse_json_object(data) if data.strip() else {}


def _parse(model: type[ModelT], fields: Json) -> ModelT:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        field, reason = first_validation_error(error)
        if field not in model.model_fields:
            reason += f" here; these are: {', '.join(model.model_fields)}"
        raise RequestError(field, f"{field} {reason}") from None


def _openapi_parameters(model: type[_Strict]) -> Json:
    schemas = model.model_json_schema()["properties"]
    return {"parameters": [{"name": n, "in": "query", "schema": s} for n, s in schemas.items()]}


def _describe_outcome(outcome: SleepOutcome) -> Json:
    """The controller returns its errors as values. Raised here, they get their own status."""
    if not isinstance(outcome, SleepState):
        raise outcome
    return {"is_sleeping": outcome.name != "awake", "weight_version": outcome.version}
