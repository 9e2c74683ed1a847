"""DeepSeek's formats: a block of calls, each with its name apart from its JSON arguments."""

import re
from collections.abc import Mapping

from tandem.text.structured_output.grammar import json_rule, literal
from tandem.text.tool_calls.base import CallSchema, ToolFormat
from tandem.text.tool_calls.parser import PartialCall, ToolParser
from tandem.text.tool_calls.scanner import SPACE, Step


def _tag(words: str) -> str:
    """DeepSeek's tags have full-width bars, and SentencePiece's sign for a space."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALL, _SEPARATOR, _CALL_END = _tag("tool call begin"), _tag("tool sep"), _tag("tool call end")
_NAME = re.compile(r"[^\s<`{]*")
_AFTER_ARGUMENTS = re.compile(r"[\s`}]*")


class SectionParser(ToolParser):
    """The format's inner tags are a call's start, the end of its name, and its end."""

    def _read_calls(self, opening: str) -> Step[bool]:
        scanner, found = self._scanner, False
        start, _, end = self._tags.inner
        yield from scanner.read_run(SPACE)
        while (yield from self._read_tag([start])) and (name := (yield from self._read_name())):
            found = True
            self._accept(call := PartialCall(name))
            yield from scanner.read_run(SPACE)
            yield from self._read_tag(["```json", "```"])
            yield from scanner.read_run(SPACE)
            if (yield from scanner.at_tag()):
                call.unsent.append("{}")
                call.complete = True
            else:
                call.complete = yield from self._read_arguments(call)
            yield from scanner.read_run(_AFTER_ARGUMENTS)
            yield from self._read_tag([end])
            yield from scanner.read_run(SPACE)
            scanner.taken.clear()
        return (yield from self._drop_if_cut_off()) or found

    def _read_name(self) -> Step[str]:
        """Empty unless it is whole."""
        yield from self._scanner.read_run(SPACE)
        name = yield from self._scanner.read_run(_NAME)
        yield from self._scanner.read_run(SPACE)
        return name if (yield from self._read_tag([self._tags.inner[1]])) else ""


class _V3Parser(SectionParser):
    def _read_name(self) -> Step[str]:
        if not (yield from super()._read_name()):  # here that is the call's type
            return ""
        yield from self._scanner.read_run(SPACE)
        name = yield from self._scanner.read_run(_NAME)
        return name if (yield from self._scanner.peek()) else ""


class DeepSeekV31(ToolFormat):
    opening, closing = _tag("tool calls begin"), _tag("tool calls end")
    inner = (_CALL, _SEPARATOR, _CALL_END)
    parser_type = SectionParser
    _between_calls = ""

    def matches(self, template_source: str) -> bool:
        return _SEPARATOR in template_source and "```json" not in template_source

    def call_rules(self, rule: str, call: CallSchema, tags: Mapping[str, str]) -> str:
        body = self._body(call.name, tags[_SEPARATOR], f"{rule}_arguments")
        arguments = json_rule(call.arguments, lenient=not call.strict)
        return f"{rule}: {tags[_CALL]} {body} {tags[_CALL_END]}\n{rule}_arguments: {arguments}"

    def calls_expression(self, several: bool, tags: Mapping[str, str]) -> str:
        more = f"({self._between_calls} call)*" if several else ""
        return f"call {more} {tags[self.closing]}"

    def _body(self, name: str, separator: str, arguments: str) -> str:
        return f"{literal(name)} {separator} {arguments}"


class DeepSeekV3(DeepSeekV31):
    """Also R1's."""

    parser_type = _V3Parser
    _between_calls = '"\\n"'

    def matches(self, template_source: str) -> bool:
        return _SEPARATOR in template_source and "```json" in template_source

    def _body(self, name: str, separator: str, arguments: str) -> str:
        head = literal(f"{name}\n```json\n")
        return f'"function" {separator} {head} {arguments} "\\n```"'
