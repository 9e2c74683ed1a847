"""Runs a template's Jinja as transformers does: in a sandbox, since it is downloaded code."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn, Self

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.meta import find_undeclared_variables
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tandem.core.errors import RequestError, TandemError
from tandem.core.json_types import write_json


class SandboxedTemplate:
    def __init__(self, source: str, constants: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise_exception, "strftime_now": _format_now}
        try:
            self._template = environment.from_string(source, {**helpers, **constants})
        except jinja2.TemplateSyntaxError as error:
            raise TandemError(
                f"the model's chat template is damaged at line {error.lineno}: {error.message}"
            ) from error
        self.variables = find_undeclared_variables(environment.parse(source))  # those it reads

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:  # a template can raise anything on messages it did not expect
            reason = str(error)[:200].encode(errors="replace").decode()
            raise RequestError(
                "messages", f"the model's chat template refused messages: {reason}"
            ) from error


def printed_as_json(value: Any, depth: int) -> Any:
    """A copy whose lists and objects, down to `depth`, print as JSON instead of as Python."""
    if depth and isinstance(value, dict):
        return _JsonObject({key: printed_as_json(item, depth - 1) for key, item in value.items()})
    if depth and isinstance(value, list):
        return _JsonList(printed_as_json(item, depth - 1) for item in value)
    return value


def with_optional_keys(value: Any) -> Any:
    """A copy in which a missing key reads as empty, where a template would fail on it."""
    if isinstance(value, dict):
        return _OptionalKeys({key: with_optional_keys(item) for key, item in value.items()})
    return [with_optional_keys(item) for item in value] if isinstance(value, list) else value


class Verbatim(str):
    """Text that `tojson` leaves as it is."""

    __slots__ = ()


class _JsonObject(dict[str, Any]):
    def __str__(self) -> str:
        return _to_json(self)


class _JsonList(list[Any]):
    def __str__(self) -> str:
        return _to_json(self)


class _Absent(jinja2.ChainableUndefined):
    """Still undefined to a test, but it can be looked into, called and added to a string."""

    __slots__ = ()

    def __add__(self, other: object) -> object:  # type: ignore[override]
        return other

    def __call__(self, *arguments: object) -> Self:  # type: ignore[override]
        return self

    __radd__ = __add__  # type: ignore[assignment]


class _OptionalKeys(dict[str, Any]):
    def __missing__(self, key: str) -> _Absent:
        return _Absent(name=key)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    if isinstance(value, Verbatim):
        return value
    value = None if isinstance(value, _Absent) else value
    return write_json(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
