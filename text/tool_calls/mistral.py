"""Mistral's formats. After the tag, older models write a JSON list of calls, and newer ones a name
and its arguments, with the tag again before each further call."""

import re
from collections.abc import Mapping, Sequence

from tandem.text.structured_output.grammar import json_rule, literal
from tandem.text.tool_calls.base import CallSchema, ToolFormat
from tandem.text.tool_calls.json_parser import JsonListParser
from tandem.text.tool_calls.parser import PartialCall
from tandem.text.tool_calls.scanner import SPACE, Step

_CALL_ID, _ARGUMENTS = "[CALL_ID]", "[ARGS]"
_NAME = re.compile(r"[\w.:/-]*")


class _Parser(JsonListParser):
    def _read_calls(self, opening: str) -> Step[bool]:
        scanner = self._scanner
        yield from scanner.read_run(SPACE)
        if (yield from scanner.peek()) in ("[", "{"):
            return (yield from super()._read_calls(opening))
        name = yield from scanner.read_run(_NAME)
        if name and (yield from self._read_tag([_CALL_ID])):
            yield from scanner.read_run(_NAME)
        if not name or not (yield from self._starts_arguments()):
            return (yield from self._drop_if_cut_off())
        self._accept(call := PartialCall(name))
        yield from scanner.read_run(SPACE)
        call.complete = yield from self._read_arguments(call)
        scanner.taken.clear()
        return True

    def _starts_arguments(self) -> Step[bool]:
        has_tag = yield from self._read_tag([_ARGUMENTS])
        return bool(has_tag) or (yield from self._scanner.peek()) == "{"


class Mistral(ToolFormat):
    """A grammar allows both forms, and the model takes the one that it knows."""

    opening = "[TOOL_CALLS]"
    inner = (_CALL_ID, _ARGUMENTS)
    parser_type = _Parser

    def matches(self, template_source: str) -> bool:
        return self.opening in template_source

    def calls_rules(
        self, calls: Sequence[CallSchema], several: bool, tags: Mapping[str, str]
    ) -> list[str]:
        items = " | ".join(f"call{index}_item" for index in range(len(calls)))
        return [
            *super().calls_rules(calls, several, tags),
            f'item: ({items}) (ITEM_ID | "}}")',
            'ITEM_ID: ", \\"id\\": \\"" CALL_ID "\\"}"',
            "CALL_ID: /[a-zA-Z0-9]{9}/",
        ]

    def call_rules(self, rule: str, call: CallSchema, tags: Mapping[str, str]) -> str:
        call_id = f"({tags[_CALL_ID]} CALL_ID)?"
        head = literal(f'{{"name": {literal(call.name)}, "arguments": ')
        return (
            f"{rule}: {literal(call.name)} {call_id} {tags[_ARGUMENTS]} {rule}_arguments\n"
            f"{rule}_item: {head} {rule}_arguments\n"
            f"{rule}_arguments: {json_rule(call.arguments, lenient=not call.strict)}"
        )

    def calls_expression(self, several: bool, tags: Mapping[str, str]) -> str:
        calls, items = (f"({tags[self.opening]} call)*", '(", " item)*') if several else ("", "")
        return f'call {calls} | ("[" | " [") item {items} "]"'
