"""The types of a tool's parameters, for formats that write each value as bare text."""

import json
from contextlib import suppress
from functools import reduce
from typing import Any
from urllib.parse import unquote

from tandem.core.json_types import parse_json

Schema = dict[str, Any]

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly"}
_ANNOTATIONS |= {"writeOnly", "$schema", "$id", "$comment", "$defs", "definitions"}
_TEXT_KEYWORDS = _ANNOTATIONS | {"type", "enum", "const", "minLength", "maxLength"}
# Of alternatives, keywords or values looked at: a parser must not hold up the event loop. Past it,
# a parameter may have any type.
_MAX_ITEMS = 256
_TYPE_NAMES = {
    str: "string",
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
_FIRST_CHARACTERS = {
    "null": "nN",
    "boolean": "tTfF",
    "integer": "-0123456789",
    "number": "-0123456789",
    "array": "[",
    "object": "{",
}
# Chat templates write these as Python does, so models do too.
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class Parameter:
    """Bare text does not say whether 7 is a number or a string. The schema does."""

    def __init__(self, schema: object, root: Schema, strict: bool) -> None:
        self.alternatives = alternatives(schema, root)
        self.types = {name for option in self.alternatives for name in types_of(option)}
        self.is_text = self.types <= {"string", "null"}
        is_plain = self.is_text and all(a.keys() <= _TEXT_KEYWORDS for a in self.alternatives)
        # A grammar can enforce a pattern, a format or a mix of types only on a quoted string.
        self.is_json = "string" not in self.types or (strict and not is_plain)

    def is_string(self, first_character: str) -> bool:
        """Whether a value that starts so can only be a string."""
        starts = "".join(_FIRST_CHARACTERS.get(name, "") for name in self.types)
        return not self.is_json and first_character not in starts

    def to_json(self, text: str) -> str:
        """A value that does not fit its type stays a string, for the caller to refuse."""
        written = PYTHON_CONSTANTS.get(text.strip(), text.strip())
        with suppress(ValueError):
            name = _TYPE_NAMES[type(parse_json(written.encode()))]
            fits = name in self.types or (name == "integer" and "number" in self.types)
            if self.is_json or (fits and name != "string"):
                return written
        return json.dumps(text, ensure_ascii=False)


def property_schema(root: Schema, key: str) -> object:
    options = alternatives(root, root)
    for option in options:
        if isinstance(properties := option.get("properties"), dict) and key in properties:
            return properties[key]
    return options[0].get("additionalProperties")


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """The schemas of which a value must fit one, with references and unions resolved."""
    found: list[Schema] = []
    pending = [schema if isinstance(schema, dict) else {}]
    for option in pending:
        keyword, members = _members(option, root)
        schemas = [member if isinstance(member, dict) else {} for member in members[:_MAX_ITEMS]]
        sizes = [len(pending) + len(members), len(option), *map(len, schemas)]
        if not members or max(sizes) > _MAX_ITEMS:
            found.append(option)
            continue
        siblings = {key: value for key, value in option.items() if key != keyword}
        pending += [member | siblings for member in schemas]
    return found


def types_of(schema: Schema) -> set[str]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    declared = schema.get("type")
    names = {*_TYPE_NAMES.values()}
    listed = declared[:_MAX_ITEMS] if isinstance(declared, list) else [declared]
    if known := {name for name in names if name in listed}:
        return known
    if isinstance(values, list) and 0 < len(values) <= _MAX_ITEMS:
        return {_TYPE_NAMES[value_type] for value_type in set(map(type, values))}
    return names


def _members(schema: Schema, root: Schema) -> tuple[str, list[object]]:
    """A keyword that stands for a choice among other schemas, and those."""
    if isinstance(pointer := schema.get("$ref"), str) and pointer.partition("/")[0] == "#":
        with suppress(LookupError, TypeError, ValueError):
            return "$ref", [reduce(_child, unquote(pointer).split("/")[1:], root)]
    for keyword in ("anyOf", "oneOf", "allOf"):
        members = schema.get(keyword)
        if isinstance(members, list) and (keyword != "allOf" or len(members) == 1):
            return keyword, members
    return "", []


def _child(node: Any, step: str) -> Any:
    return node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
