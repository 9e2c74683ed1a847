"""Turns a schema into Lark rules for Gemma 4's notation.

It starts from the rewritten schema, which has few keywords and no contradictions. Numbers look the
same as in JSON. What the notation's rules cannot hold to the schema, such as a string with a
pattern, is written as JSON too, and the parser reads both.
"""

import re
from typing import Any

from tandem.core.json_types import write_json
from tandem.core.sampling_params import MAX_GRAMMAR_CHARACTERS
from tandem.text.structured_output.grammar import literal, rewritten_json_rule
from tandem.text.structured_output.rewriting import Unenforceable, check_time, rewriting
from tandem.text.structured_output.schema.evaluator import Options
from tandem.text.structured_output.schema.writer import rewrite_schema
from tandem.text.tool_calls.bare_value_grammar import length_bounds, text_without
from tandem.text.tool_calls.base import CallSchema, is_literal
from tandem.text.tool_calls.parameters import Schema

QUOTE = '<|"|>'
BARE_KEY = re.compile(r'[^:,{}\[\]<"]*')

_ANY_KEY = "/[A-Za-z0-9_.-]+:/"
_ANY_VALUE: Schema = {
    "anyOf": [{"type": name} for name in ("string", "array", "object", "number", "boolean", "null")]
}


def argument_rules(rule: str, call: CallSchema, quote: str) -> list[str]:
    """`quote` is the Lark expression for the tag around strings."""
    with rewriting("tools"):
        schema = rewrite_schema(call.arguments, Options(lenient=not call.strict))
        return _Writer(rule, schema, quote).write()


class _Writer:
    def __init__(self, rule: str, root: Schema, quote: str) -> None:
        self._rule, self._quote = rule, quote
        self._shared = {key: root[key] for key in ("$defs", "x-guidance") if key in root}
        self._root = {key: value for key, value in root.items() if key not in self._shared}
        self._names: dict[str, str] = {}  # of rules, by the reference or the body that they have
        self._pending: list[tuple[str, Schema]] = []
        self._rules: list[str] = []
        self._size = 0

    def write(self) -> list[str]:
        self._pending.append((self._rule, self._root))
        for name, schema in self._pending:  # it grows meanwhile
            self._add(name, self._value(schema))
        return self._rules

    def _value(self, schema: Schema | bool) -> str:
        """An expression that needs no brackets around it."""
        check_time()
        if not isinstance(schema, dict) or not schema:
            return self._later("any", _ANY_VALUE)
        if pointer := schema.get("$ref"):
            return self._later(pointer, self._shared["$defs"][pointer.rpartition("/")[2]])
        if options := schema.get("anyOf"):
            return _either([self._value(option) for option in options])
        if (values := schema.get("enum")) is not None:
            return _either([self._constant(value) for value in values])
        match schema.get("type"):
            case "string" if schema.keys() <= {"type", "minLength", "maxLength"}:
                return self._string(text_without([QUOTE]) + length_bounds(schema))
            case "array" if "prefixItems" not in schema:
                return self._array(schema)
            case "object" if self._is_plain_object(schema):
                return self._object(schema)
        return self._json(schema)

    def _constant(self, value: Any) -> str:
        """The rewritten schema has only scalars as constants."""
        if isinstance(value, str) and QUOTE not in value:
            return self._string(literal(value))
        return literal(write_json(value))

    def _string(self, terminal: str) -> str:
        quote = self._quote
        if is_literal(quote):  # llguidance's lexer never gives back what it has read
            return self._define(f"{quote} ({terminal}) {quote}", is_terminal=True)
        return f"({quote} {self._define(terminal, is_terminal=True)} {quote})"

    def _array(self, schema: Schema) -> str:
        low, high = schema.get("minItems", 0), schema.get("maxItems")
        if high == 0 or schema.get("items") is False:
            return '("[" "]")'
        item = self._define(self._value(schema.get("items", True)))
        counts = f"{max(low - 1, 0)},{'' if high is None else high - 1}"
        items = item if high == 1 else f'{item} ("," {item}){{{counts}}}'
        return f'("[" ({items}){"" if low else "?"} "]")'

    @staticmethod
    def _is_plain_object(schema: Schema) -> bool:
        if "minProperties" in schema or "maxProperties" in schema:
            return False
        return any(schema.get("properties", {}).values()) or not (
            schema.get("properties") or schema.get("patternProperties")
        )

    def _object(self, schema: Schema) -> str:
        """The declared keys, in the order of the model's template, or any if none is declared."""
        named = {key: value for key, value in schema.get("properties", {}).items() if value}
        others = schema.get("additionalProperties", True)
        if not named:
            member = others and self._define(f"{_ANY_KEY} {self._value(others)}")
            return f'("{{" ({member} ("," {member})*)? "}}")' if member else '("{" "}")'
        required = {*schema.get("required", ())}
        # From the last key back: the members from here on, if they come first and after another.
        first = later = '"}"'
        for key in sorted(named, key=str.lower, reverse=True):
            member = self._define(f"{self._key(key)} {self._value(named[key])}")
            is_optional = key not in required
            first = self._define(f"{member} {later}" + f" | {first}" * is_optional)
            later = self._define(f'("," {member}){"?" * is_optional} {later}')
        return f'("{{" {first})'

    def _key(self, key: str) -> str:
        if key and key == key.strip() and BARE_KEY.fullmatch(key):
            return literal(f"{key}:")
        return f'{self._constant(key)} ":"'

    def _json(self, schema: Schema) -> str:
        is_nested = schema.get("type") in ("array", "object")
        return self._define(rewritten_json_rule(schema | self._shared if is_nested else schema))

    def _later(self, key: str, schema: Schema) -> str:
        """The name of a rule that may refer to itself."""
        if key not in self._names:
            self._names[key] = f"{self._rule}{len(self._names)}"
            self._pending.append((self._names[key], schema))
        return self._names[key]

    def _define(self, body: str, is_terminal: bool = False) -> str:
        if body not in self._names:
            name = f"{self._rule}{len(self._names)}"
            self._names[body] = name.upper() if is_terminal else name
            self._add(self._names[body], body)
        return self._names[body]

    def _add(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")
        self._size += len(self._rules[-1])
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise Unenforceable(
                f"a schema makes a grammar of more than {MAX_GRAMMAR_CHARACTERS:,} characters, "
                "which is the limit; shorten it"
            )


def _either(options: list[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"
