"""Qwen3-Coder's format: tags like XML's, with each parameter's value as bare text."""

from collections.abc import Mapping

from tandem.text.structured_output.grammar import literal
from tandem.text.tool_calls.bare_value_grammar import ANY_KEY, ParameterSyntax, parameter_rules
from tandem.text.tool_calls.bare_values import NAME, BareValueParser
from tandem.text.tool_calls.base import CallSchema, ToolFormat
from tandem.text.tool_calls.parser import PartialCall
from tandem.text.tool_calls.scanner import SPACE, Step

_OPENING, _CLOSING = "<tool_call>", "</tool_call>"
_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"


def _head(key: str | None) -> str:
    if key is None:
        return f'{literal(_PARAMETER)} {ANY_KEY} ">\\n"'
    return literal(f"{_PARAMETER}{key}>\n")


_SYNTAX = ParameterSyntax(
    _head, literal(f"\n{_PARAMETER_END}\n"), (_PARAMETER_END, _PARAMETER, _CLOSING)
)


class _Parser(BareValueParser):
    _other_openings = (_FUNCTION,)
    _key_start, _value_end, _call_end, _padding = _PARAMETER, _PARAMETER_END, _FUNCTION_END, "\n"

    def _read_calls(self, opening: str) -> Step[bool]:
        scanner, found = self._scanner, False
        is_bare = opening == _FUNCTION
        if not is_bare:
            yield from scanner.read_run(SPACE)
        while (is_bare and not found) or (yield from self._read_tag([_FUNCTION])):
            name = yield from self._read_key()
            function = self._functions.get(name)
            # A call without the opening tag has escaped the grammar, so it is no strict tool's.
            if not name or (is_bare and (function is None or function.strict)):
                return found if name else (yield from self._drop_if_cut_off()) or found
            found = True
            self._accept(call := PartialCall(name))
            call.complete = yield from self._read_parameters(call)
            yield from scanner.read_run(SPACE)
            scanner.taken.clear()
        return (yield from self._drop_if_cut_off()) or found

    def _read_key(self) -> Step[str]:
        """A function's name is written in the same way."""
        name = yield from self._scanner.read_run(NAME)
        return name.strip() if (yield from self._scanner.skip(">")) else ""


class Qwen3Coder(ToolFormat):
    opening, closing = _OPENING, _CLOSING
    parser_type = _Parser

    def matches(self, template_source: str) -> bool:
        return all(tag in template_source for tag in (_OPENING, _FUNCTION, _PARAMETER))

    def call_rules(self, rule: str, call: CallSchema, tags: Mapping[str, str]) -> str:
        rules = parameter_rules(f"{rule}_parameters", call, _SYNTAX)
        head = literal(f"{_FUNCTION}{call.name}>\n")
        return "\n".join([f"{rule}: {head} {rule}_parameters {literal(_FUNCTION_END)}", *rules])
