"""GLM's format: the name, then each key and its bare value in tags. GLM-4.5 and 4.6 put a newline
after each of those, and GLM-4.7 does not."""

import re
from collections.abc import Mapping

from tandem.text.structured_output.grammar import literal
from tandem.text.tool_calls.bare_value_grammar import ANY_KEY, ParameterSyntax, parameter_rules
from tandem.text.tool_calls.bare_values import NAME, BareValueParser
from tandem.text.tool_calls.base import CallSchema, ToolFormat
from tandem.text.tool_calls.parser import PartialCall
from tandem.text.tool_calls.scanner import SPACE, Step

_OPENING, _CLOSING = "<tool_call>", "</tool_call>"
_KEY, _KEY_END, _VALUE, _VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_FUNCTION = re.compile(r"[\w.:/-]*")
_NEWLINE = '"\\n"?'


class _Parser(BareValueParser):
    _key_start, _value_end, _call_end = _KEY, _VALUE_END, _CLOSING

    def _read_calls(self, opening: str) -> Step[bool]:
        scanner = self._scanner
        yield from scanner.read_run(SPACE)
        name = yield from scanner.read_run(_FUNCTION)
        yield from scanner.read_run(SPACE)
        if not (yield from scanner.peek()):
            return (yield from self._drop_if_cut_off())
        if not (name and (yield from self._comes(_KEY, _CLOSING, "{"))):
            return False
        self._accept(call := PartialCall(name))
        call.complete = yield from self._read_parameters(call)
        scanner.taken.clear()
        return True

    def _read_key(self) -> Step[str]:
        key = yield from self._scanner.read_run(NAME)
        if not (yield from self._read_tag([_KEY_END])):
            return ""
        yield from self._scanner.read_run(SPACE)
        return key.strip() if (yield from self._read_tag([_VALUE])) else ""


class Glm45(ToolFormat):
    opening, closing = _OPENING, _CLOSING
    inner = (_KEY, _KEY_END, _VALUE, _VALUE_END)
    end_tags = ("<|observation|>", "<|user|>")
    parser_type = _Parser

    def matches(self, template_source: str) -> bool:
        return _OPENING in template_source and _KEY in template_source

    def call_rules(self, rule: str, call: CallSchema, tags: Mapping[str, str]) -> str:
        def head(key: str | None) -> str:
            name = ANY_KEY if key is None else literal(key)
            return f"{tags[_KEY]} {name} {tags[_KEY_END]} {_NEWLINE} {tags[_VALUE]}"

        syntax = ParameterSyntax(head, tags[_VALUE_END], (_VALUE_END,), _NEWLINE)
        rules = parameter_rules(f"{rule}_parameters", call, syntax)
        return "\n".join([f"{rule}: {literal(call.name)} {_NEWLINE} {rule}_parameters", *rules])

    def calls_expression(self, several: bool, tags: Mapping[str, str]) -> str:
        block = f"call {tags[_CLOSING]}"
        return f"{block} ({_NEWLINE} {tags[_OPENING]} {block})*" if several else block
