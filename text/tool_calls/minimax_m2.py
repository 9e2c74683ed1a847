"""MiniMax-M2's format: a block of `invoke` elements, with each parameter's value as bare text."""

from collections.abc import Mapping

from tandem.text.structured_output.grammar import literal
from tandem.text.tool_calls.bare_value_grammar import ANY_KEY, ParameterSyntax, parameter_rules
from tandem.text.tool_calls.bare_values import NAME, BareValueParser
from tandem.text.tool_calls.base import CallSchema, ToolFormat
from tandem.text.tool_calls.parser import PartialCall
from tandem.text.tool_calls.scanner import SPACE, Step

_INVOKE, _INVOKE_END = "<invoke name=", "</invoke>"
_PARAMETER, _PARAMETER_END = "<parameter name=", "</parameter>"


def _head(key: str | None) -> str:
    if key is None:
        return " ".join([literal(_PARAMETER + '"'), ANY_KEY, literal('">')])
    return literal(f'{_PARAMETER}"{key}">')


_SYNTAX = ParameterSyntax(_head, literal(f"{_PARAMETER_END}\n"), (_PARAMETER_END,))


class _Parser(BareValueParser):
    _key_start, _value_end, _call_end = _PARAMETER, _PARAMETER_END, _INVOKE_END

    def _read_calls(self, opening: str) -> Step[bool]:
        scanner, found = self._scanner, False
        yield from scanner.read_run(SPACE)
        while (yield from self._read_tag([_INVOKE])) and (name := (yield from self._read_key())):
            found = True
            self._accept(call := PartialCall(name))
            call.complete = yield from self._read_parameters(call)
            yield from scanner.read_run(SPACE)
            scanner.taken.clear()
        return (yield from self._drop_if_cut_off()) or found

    def _read_key(self) -> Step[str]:
        """A function's name is written in the same way: in either kind of quotes, or in none."""
        name = (yield from self._scanner.read_run(NAME)).strip()
        if name[:1] == name[-1:] in ('"', "'"):
            name = name[1:-1]
        return name if (yield from self._scanner.skip(">")) else ""


class MiniMaxM2(ToolFormat):
    opening, closing = "<minimax:tool_call>", "</minimax:tool_call>"
    parser_type = _Parser

    def matches(self, template_source: str) -> bool:
        return self.opening in template_source and _INVOKE in template_source

    def call_rules(self, rule: str, call: CallSchema, tags: Mapping[str, str]) -> str:
        rules = parameter_rules(f"{rule}_parameters", call, _SYNTAX)
        head, end = literal(f'{_INVOKE}"{call.name}">\n'), literal(f"{_INVOKE_END}\n")
        return "\n".join([f"{rule}: {head} {rule}_parameters {end}", *rules])

    def calls_expression(self, several: bool, tags: Mapping[str, str]) -> str:
        return f'"\\n" call{"+" * several} {tags[self.closing]}'
