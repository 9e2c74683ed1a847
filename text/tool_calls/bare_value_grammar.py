"""Writes the Lark rules for parameters whose values are bare text between tags."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tandem.core.errors import RequestError, short_repr
from tandem.core.json_types import parse_json, write_json
from tandem.text.structured_output.grammar import json_rule, literal
from tandem.text.structured_output.rewriting import check_time, rewriting
from tandem.text.tool_calls.bare_values import NAME
from tandem.text.tool_calls.base import CallSchema, is_literal
from tandem.text.tool_calls.parameters import Parameter, Schema, alternatives, types_of

ANY_KEY = "/[A-Za-z0-9_.-]+/"
_WHOLE_OBJECT_KEYWORDS = ["$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const"]
_WHOLE_OBJECT_KEYWORDS += ["patternProperties", "propertyNames", "minProperties", "maxProperties"]
_WHOLE_OBJECT_KEYWORDS += ["dependencies", "dependentRequired", "dependentSchemas"]


class ParameterSyntax(NamedTuple):
    """How a format writes one parameter, in Lark."""

    head: Callable[[str | None], str]  # all before the value, for a key or for any
    value_end: str
    banned: Sequence[str]  # texts that the parser might take for the end of a value
    after: str = ""


def parameter_rules(rule: str, call: CallSchema, syntax: ParameterSyntax) -> list[str]:
    with rewriting("tools"):
        return list(_parameter_rules(rule, call, syntax))


def text_without(banned: Sequence[str]) -> str:
    """A terminal for any text that contains none of these."""
    options = "|".join(re.escape(text).replace("/", r"\/") for text in banned)
    return f"/(?s:.*)/ & ~/(?s:.*)({options})(?s:.*)/"


def length_bounds(schema: Schema) -> str:
    """What to add to a terminal for text, to hold it to the schema's lengths."""
    low, high = (schema.get(key) for key in ("minLength", "maxLength"))
    low, high = (str(bound) if type(bound) is int else "" for bound in (low, high))
    return f" & /(?s:.{{{low or 0},{high}}})/" if low or high else ""


def _parameter_rules(rule: str, call: CallSchema, syntax: ParameterSyntax) -> Iterator[str]:
    """The declared parameters in their order, or any if the schema declares none."""
    root = call.arguments
    first, *others = alternatives(root, root)
    schema = root if others else first
    properties, required = schema.get("properties"), schema.get("required")
    needed = dict.fromkeys(map(str, required if isinstance(required, list) else ()))
    extra = schema.get("additionalProperties", True)
    properties = dict(properties) if isinstance(properties, dict) else {}
    properties |= {key: extra for key in needed if key not in properties}
    if call.strict:
        _check_enforceable(call.name, schema, properties)
    # A value's schema is compiled alone, so its references must lead into a copy of the tool's.
    copy = {key: value for key, value in _with_moved_references(root).items() if key != "$id"}
    definitions, items = {"$defs": {"tool": copy}}, []
    for index, (key, value) in enumerate(properties.items()):
        check_time()
        if value is not False:
            item = f"({syntax.head(key)} {rule}{index} {syntax.after})"
            items.append(item if key in needed else f"{item}?")
            yield _value_rule(f"{rule}{index}", value, call, definitions, syntax)
    if extra is not False and not items and not (call.strict and "properties" in schema):
        items.append(f"({syntax.head(None)} {rule}_any {syntax.after})*")
        yield _value_rule(f"{rule}_any", extra, call, definitions, syntax)
    yield f"{rule}: {' '.join(items) or literal('')}"


def _check_enforceable(name: str, schema: Schema, properties: Schema) -> None:
    faults = [f"has {word} at its top" for word in _WHOLE_OBJECT_KEYWORDS if word in schema]
    faults += [
        f"names a parameter {short_repr(key)}"
        for key in properties
        if not (key and key == key.strip() and NAME.fullmatch(key))
    ]
    if faults:
        raise RequestError(
            "tools",
            f"tools cannot be enforced: the schema of {name!r} {faults[0]}, which this model's "
            "format for calls cannot express; change that, or leave out strict",
        )


def _value_rule(
    rule: str, schema: object, call: CallSchema, definitions: Schema, syntax: ParameterSyntax
) -> str:
    """A value and the tag that closes it."""
    parameter = Parameter(schema, call.arguments, call.strict)
    if parameter.is_json:
        own = schema if isinstance(schema, dict) else {}
        moved = _with_moved_references(own)
        value = json_rule(own if moved == own else moved | definitions, lenient=not call.strict)
        return f"{rule}: {rule}_json {syntax.value_end}\n{rule}_json: {value}"
    options = parameter.alternatives if parameter.is_text else [{}]
    texts = " | ".join(text for option in options for text in _texts(option, syntax.banned))
    if not is_literal(syntax.value_end):
        return f"{rule}: {rule.upper()} {syntax.value_end}\n{rule.upper()}: {texts}"
    # One terminal with its end, since llguidance's lexer never gives back what it has read.
    return f"{rule}: {rule.upper()}\n{rule.upper()}: ({texts}) {syntax.value_end}"


def _with_moved_references(schema: Schema) -> Any:
    return parse_json(write_json(schema).replace('"$ref": "#', '"$ref": "#/$defs/tool').encode())


def _texts(schema: Schema, banned: Sequence[str]) -> list[str]:
    """Lark terminals for the values of a schema that allows only strings and null."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and values:
        return [literal(value if isinstance(value, str) else write_json(value)) for value in values]
    texts = {"string": f"({text_without(banned)}{length_bounds(schema)})", "null": '"null"'}
    return [text for name, text in texts.items() if name in types_of(schema)]
