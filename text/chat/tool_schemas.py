"""Restates a tool's schema, with the same meaning, for a template that fails on it."""

from typing import Any

from tandem.core.json_types import write_json


def types_as_any_of(schema: Any) -> Any:
    """A list of types, or the type null, becomes an anyOf. Hermes's templates recurse without end
    on a type that they have no name for, but do not look into an anyOf."""
    if not isinstance(schema, dict):
        return schema
    inner = {
        k: types_as_any_of(schema[k]) for k in ("items", "additionalProperties") if k in schema
    }
    if isinstance(properties := schema.get("properties"), dict):
        inner["properties"] = {name: types_as_any_of(each) for name, each in properties.items()}
    schema = schema | inner
    types = ["null"] if schema.get("type") == "null" else schema.get("type")
    if not isinstance(types, list):
        return schema
    del schema["type"]
    choice = {"anyOf": [{"type": name} for name in types]}
    if "anyOf" in schema:
        return {"allOf": [schema, choice]}
    return choice | schema


def defaults_as_text(schema: Any) -> Any:
    """gpt-oss's template adds the default of a parameter with an enum or a oneOf to a string."""
    if not isinstance(schema, dict) or not isinstance(properties := schema.get("properties"), dict):
        return schema
    restated = {
        name: each | {"default": write_json(each["default"], ensure_ascii=False)}
        for name, each in properties.items()
        if isinstance(each, dict) and (each.get("enum") or each.get("oneOf"))
        if not isinstance(each.get("default", ""), str)
    }
    return schema | {"properties": properties | restated}
