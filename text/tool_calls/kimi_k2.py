"""Kimi-K2's format: a block like DeepSeek's, in which a call's id carries the function's name."""

import re
from collections.abc import Mapping

from tandem.text.structured_output.grammar import json_rule, literal
from tandem.text.tool_calls.base import CallSchema, ToolFormat
from tandem.text.tool_calls.deepseek import SectionParser
from tandem.text.tool_calls.scanner import Step

_CALL, _ARGUMENTS = "<|tool_call_begin|>", "<|tool_call_argument_begin|>"
_CALL_END = "<|tool_call_end|>"
_NAMESPACE = "functions."
_NUMBER = re.compile(r":\d+$")


def call_id(name: str, number: int | str) -> str:
    """`number` counts the calls of the whole chat."""
    return f"{_NAMESPACE}{name}:{number}"


class _Parser(SectionParser):
    def _read_name(self) -> Step[str]:
        return _NUMBER.sub("", (yield from super()._read_name()).removeprefix(_NAMESPACE))


class KimiK2(ToolFormat):
    opening, closing = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    inner = (_CALL, _ARGUMENTS, _CALL_END)
    parser_type = _Parser

    def matches(self, template_source: str) -> bool:
        return _ARGUMENTS in template_source

    def call_rules(self, rule: str, call: CallSchema, tags: Mapping[str, str]) -> str:
        body = f"{rule.upper()}_ID {tags[_ARGUMENTS]} {rule}_arguments"
        return (
            f"{rule}: {tags[_CALL]} {body} {tags[_CALL_END]}\n"
            f"{rule.upper()}_ID: {literal(call_id(call.name, ''))} /[0-9]{{1,5}}/\n"
            f"{rule}_arguments: {json_rule(call.arguments, lenient=not call.strict)}"
        )

    def calls_expression(self, several: bool, tags: Mapping[str, str]) -> str:
        return f"call{'+' * several} {tags[self.closing]}"
