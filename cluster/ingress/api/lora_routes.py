"""The routes that load and unload LoRA adapters. Their bodies and answers are vLLM's."""

from typing import Annotated

from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse
from pydantic import AfterValidator, Field

from tandem.cluster.common.controller_client import ControllerClient
from tandem.cluster.ingress.api.admin_calls import (
    AdminBodyReader,
    PathText,
    Strict,
    openapi_extra,
    parse,
    result_of,
)
from tandem.cluster.ingress.api.auth import require_admin
from tandem.core.config import ServeConfig
from tandem.core.lora_settings import check_adapter_name

Name = Annotated[str, AfterValidator(check_adapter_name)]


class LoadBody(Strict):
    lora_name: Name = Field(description="What requests give as their model.")
    lora_path: PathText = Field(description="A folder on the head node, or a Hugging Face name.")
    load_inplace: bool = Field(default=False, description="Replace any adapter of that name.")


class UnloadBody(Strict):
    lora_name: Name
    lora_int_id: int | None = Field(default=None, description="It has no effect.")


class LoraRoutes:
    def __init__(self, config: ServeConfig, controller: ControllerClient) -> None:
        self._config = config
        self._controller = controller
        self._body = AdminBodyReader()

    def add_to(self, app: FastAPI) -> None:
        for route, body in (
            (self.load_lora_adapter, LoadBody),
            (self.unload_lora_adapter, UnloadBody),
        ):
            extra, path = openapi_extra(body=body), f"/v1/{route.__name__}"
            app.post(path, openapi_extra=extra, response_class=PlainTextResponse)(route)

    async def load_lora_adapter(self, request: Request) -> str:
        """Returns once every actor can serve the adapter. Administrative."""
        require_admin(self._config, request)
        body = parse(LoadBody, await self._body.read(request))
        arguments = (body.lora_name, body.lora_path, body.load_inplace)
        result_of(await self._controller.load_adapter(*arguments))
        return f"Success: the adapter {body.lora_name!r} is loaded."

    async def unload_lora_adapter(self, request: Request) -> str:
        """Requests that have the adapter run to their end. Administrative."""
        require_admin(self._config, request)
        name = parse(UnloadBody, await self._body.read(request)).lora_name
        result_of(await self._controller.unload_adapter(name))
        return f"Success: the adapter {name!r} is unloaded."
