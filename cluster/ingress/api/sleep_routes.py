"""The routes with which a training loop borrows the GPUs and swaps weights."""

from typing import Annotated, Literal

from fastapi import FastAPI, Request
from pydantic import Field

from tandem.cluster.common.controller_client import ControllerClient
from tandem.cluster.common.errors import Unavailable
from tandem.cluster.common.messages import SleepOutcome
from tandem.cluster.ingress.api.admin_calls import (
    AdminBodyReader,
    PathText,
    Strict,
    openapi_extra,
    parse,
    result_of,
)
from tandem.cluster.ingress.api.auth import require_admin
from tandem.cluster.ingress.api.json_encoding import Json
from tandem.cluster.ingress.cluster_client import ClusterClient
from tandem.core.config import ServeConfig
from tandem.core.errors import RequestError, short_repr

Seconds = Annotated[float, Field(ge=0, le=86400)]


class _RunningRequests(Strict):
    mode: Literal["wait", "abort"] = Field(default="wait", description="For running requests.")
    timeout: Seconds = Field(default=60, description="The longest wait for them, in seconds.")

    @property
    def seconds(self) -> float:
        return self.timeout * (self.mode == "wait")


class SleepQuery(_RunningRequests):
    level: Literal["1", "2"] = Field(
        default="1", description="Under --enable-sleep-mode, 1 keeps the processes. 2 never does."
    )


class UpdateQuery(_RunningRequests):
    load_timeout: Seconds = Field(default=600, description="The longest wait for actors.")


class WakeUpQuery(Strict):
    tags: Literal["weights", "kv_cache", "scheduling"] | None = Field(
        default=None, description="Any of them wakes everything."
    )
    timeout: Seconds = Field(default=600, description="The longest wait for actors, in seconds.")


class WakeUpBody(Strict):
    model_path: PathText | None = Field(
        default=None, description="A folder or a Hugging Face name. Default: the last that worked."
    )


class UpdateBody(Strict):
    model_path: PathText = Field(description="A folder or a Hugging Face name.")


class SleepRoutes:
    def __init__(
        self, config: ServeConfig, cluster_client: ClusterClient, controller: ControllerClient
    ) -> None:
        self._config = config
        self._cluster_client = cluster_client
        self._controller = controller
        self._body = AdminBodyReader()

    def add_to(self, app: FastAPI) -> None:
        app.post("/sleep", openapi_extra=openapi_extra(SleepQuery))(self.sleep)
        app.post("/wake_up", openapi_extra=openapi_extra(WakeUpQuery, WakeUpBody))(self.wake_up)
        update_extra = openapi_extra(UpdateQuery, UpdateBody)
        app.post("/update_weights", openapi_extra=update_extra)(self.update_weights)
        app.get("/is_sleeping")(self.is_sleeping)

    async def sleep(self, request: Request) -> Json:
        """Frees weights and KV. Requests get 503 until /wake_up. Administrative."""
        require_admin(self._config, request)
        query = parse(SleepQuery, dict(request.query_params))
        if name := next(iter(await self._body.read(request)), None):
            raise RequestError(name, f"/sleep takes only query parameters; got {short_repr(name)}")
        keeps_actors = self._config.has_quick_sleep and query.level == "1"
        return _describe(await self._controller.sleep(query.seconds, keeps_actors))

    async def wake_up(self, request: Request) -> Json:
        """Loads the weights again, or new ones, and returns once they serve. Administrative."""
        require_admin(self._config, request)
        query = parse(WakeUpQuery, dict(request.query_params))
        path = parse(WakeUpBody, await self._body.read(request)).model_path
        return _describe(await self._controller.wake_up(path, query.timeout))

    async def update_weights(self, request: Request) -> Json:
        """Loads new weights into the running actors. New requests wait for it. Administrative."""
        require_admin(self._config, request)
        query = parse(UpdateQuery, dict(request.query_params))
        path = parse(UpdateBody, await self._body.read(request)).model_path
        limits = (query.seconds, query.load_timeout)
        return _describe(await self._controller.update_weights(path, *limits))

    async def is_sleeping(self) -> Json:
        """True from the start of /sleep to the end of /wake_up."""
        if self._cluster_client.sleep_state is None:
            raise Unavailable("this ingress replica has not heard from the controller yet")
        return {"is_sleeping": self._cluster_client.sleep_state.is_sleeping}


def _describe(outcome: SleepOutcome) -> Json:
    state = result_of(outcome)
    return {"is_sleeping": state.is_sleeping, "weight_version": state.version}
