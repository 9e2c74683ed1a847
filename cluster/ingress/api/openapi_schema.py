"""The bodies' schemas for /openapi.json. FastAPI cannot see them, since we parse in threads."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from tandem.cluster.ingress.api.auth import OPEN_PATHS
from tandem.cluster.ingress.api.openai.protocol import SAMPLING_FIELDS, Body, GenerationBody
from tandem.core.sampling_params import SamplingParams

_REFERENCE = "#/components/schemas/{model}"


def complete_openapi_schema(app: FastAPI, bodies: dict[str, type[Body]]) -> None:
    """Adds bodies, security and errors to the app's document. Call it after the last route."""
    document = app.openapi()
    models: list[type[BaseModel]] = [SamplingParams, *bodies.values()]
    _, found = models_json_schema([(m, "validation") for m in models], ref_template=_REFERENCE)
    schemas: dict[str, Any] = found["$defs"]
    sampling = schemas.pop("SamplingParams")["properties"]
    for path, body in bodies.items():
        if issubclass(body, GenerationBody):
            properties = schemas[body.__name__]["properties"]
            for name in SAMPLING_FIELDS:  # their defaults depend on the model and the route
                properties.setdefault(
                    name, {k: v for k, v in sampling[name].items() if k != "default"}
                )
        content = {"application/json": {"schema": {"$ref": _REFERENCE.format(model=body.__name__)}}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    components = document.setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas)
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["security"] = [] if path in OPEN_PATHS else [{"key": []}]
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error in OpenAI's form"}
