"""The type of a JSON document inside a request or a config, such as a schema."""

from typing import Annotated

from pydantic import GetPydanticSchema, JsonValue
from pydantic_core.core_schema import any_schema

# Pydantic does not walk the values: whoever reads them checks them, within limits of its own.
JsonObject = dict[str, Annotated[JsonValue, GetPydanticSchema(lambda *_: any_schema())]]
