"""Gemma 4's format: `call:NAME{key:value}`. The arguments nest as JSON does, but keys are bare, and
a string stands unescaped between two of a tag."""

import json
import re
from collections.abc import Mapping

from tandem.text.structured_output.grammar import literal
from tandem.text.tool_calls.base import CallSchema, ToolFormat
from tandem.text.tool_calls.gemma4_grammar import BARE_KEY, QUOTE, argument_rules
from tandem.text.tool_calls.parameters import PYTHON_CONSTANTS
from tandem.text.tool_calls.parser import PartialCall, ToolParser
from tandem.text.tool_calls.scanner import SPACE, Sink, Step

_CALL = "call:"
_FUNCTION = re.compile(r"[\w.:/-]*")
_SCALAR = re.compile(r"[^,{}\[\]<]*")
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_UNTIL_TAG = re.compile(r"[^<]*")
_CLOSING_BRACKETS = {"{": "}", "[": "]"}


class _Parser(ToolParser):
    """It also reads JSON's keys and strings, in which a grammar has the model write some values."""

    def _read_calls(self, opening: str) -> Step[bool]:
        scanner = self._scanner
        yield from scanner.read_run(SPACE)
        head = yield from scanner.read_run(_FUNCTION)
        name = head.removeprefix(_CALL)
        if not name or name == head or (yield from scanner.peek()) != "{":
            return (yield from self._drop_if_cut_off())
        self._accept(call := PartialCall(name))
        call.complete = yield from self._read_container(call.unsent.append)
        scanner.taken.clear()
        return True

    def _read_container(self, sink: Sink) -> Step[bool]:
        """Passes it on as JSON. True if it closed. A loop, since a model may nest without end."""
        scanner, open_brackets = self._scanner, list[str]()
        while True:
            if (character := (yield from scanner.peek())) in _CLOSING_BRACKETS:
                open_brackets.append(_CLOSING_BRACKETS[character])
                sink(scanner.take())
                separator = ""
            elif (yield from self._read_scalar(sink)):
                separator = ", "
            else:
                return False
            yield from scanner.read_run(_BETWEEN_ITEMS)
            while (yield from scanner.skip(open_brackets[-1])):
                sink(open_brackets.pop())
                if not open_brackets:
                    return True
                separator = ", "
                yield from scanner.read_run(_BETWEEN_ITEMS)
            if open_brackets[-1] == "}":
                if (key := (yield from self._read_key())) is None:
                    return False
                separator += f"{key}: "
            sink(separator)

    def _read_key(self) -> Step[str | None]:
        """As JSON. None unless it is whole."""
        scanner, pieces = self._scanner, list[str]()
        if bare := (yield from scanner.read_run(BARE_KEY)):
            pieces.append(json.dumps(bare.strip(), ensure_ascii=False))
        elif not (yield from self._read_string(pieces.append)):
            return None
        yield from scanner.read_run(SPACE)
        has_colon = yield from scanner.skip(":")
        yield from scanner.read_run(SPACE)
        return "".join(pieces) if has_colon else None

    def _read_scalar(self, sink: Sink) -> Step[bool]:
        if (yield from self._scanner.peek()) in ("<", '"'):
            return (yield from self._read_string(sink))
        text = (yield from self._scanner.read_run(_SCALAR)).strip()
        if not (text and (yield from self._scanner.peek())):
            return False
        value = PYTHON_CONSTANTS.get(text, text)
        # Anything else is a string that the model forgot to quote.
        sink(value if _JSON_SCALAR.fullmatch(value) else json.dumps(text, ensure_ascii=False))
        return True

    def _read_string(self, sink: Sink) -> Step[bool]:
        """True if a string was next, and closed."""
        scanner = self._scanner
        if (yield from scanner.peek()) == '"':
            return (yield from scanner.stream_value(sink))
        if not (yield from self._read_tag([QUOTE])):
            return False
        sink('"')
        while (character := (yield from scanner.peek())) and (
            tag := (yield from self._read_tag([QUOTE]))
        ) is not None:
            if tag:
                sink('"')
                return True
            piece = scanner.take() if character == "<" else scanner.take_run(_UNTIL_TAG)
            sink(json.dumps(piece, ensure_ascii=False)[1:-1])
        return False


class Gemma4(ToolFormat):
    opening, closing = "<|tool_call>", "<tool_call|>"
    inner = (QUOTE,)
    end_tags = ("<|tool_response>",)
    parser_type = _Parser

    def matches(self, template_source: str) -> bool:
        return self.opening in template_source and self.closing in template_source

    def call_rules(self, rule: str, call: CallSchema, tags: Mapping[str, str]) -> str:
        rules = argument_rules(f"{rule}_arguments", call, tags[QUOTE])
        return "\n".join([f"{rule}: {literal(_CALL + call.name)} {rule}_arguments", *rules])

    def calls_expression(self, several: bool, tags: Mapping[str, str]) -> str:
        block = f"call {tags[self.closing]}"
        return f"{block} ({tags[self.opening]} {block})*" if several else block
