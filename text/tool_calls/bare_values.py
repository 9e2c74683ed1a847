"""Reads calls whose values are bare text between tags, to which only the schema gives types."""

import json
import re
from abc import abstractmethod

from tandem.text.tool_calls.parameters import Parameter, property_schema
from tandem.text.tool_calls.parser import PartialCall, ToolParser
from tandem.text.tool_calls.scanner import SPACE, Sink, Step

NAME = re.compile(r"[^<>\n]*")
_UNTIL_TAG = re.compile(r"[^<]*")


class BareValueParser(ToolParser):
    _key_start: str
    _value_end: str
    _call_end: str
    _padding = ""  # a character on either side of a value that is no part of it

    @abstractmethod
    def _read_key(self) -> Step[str]:
        """Reads from the key to its value. Empty unless all that is whole."""

    def _read_parameters(self, call: PartialCall) -> Step[bool]:
        """True if the call closed. The block's closing tag stays unread."""
        scanner, function = self._scanner, self._functions.get(call.name)
        root, strict = (function.parameters or {}, function.strict) if function else ({}, False)
        closing = self._tags.closing
        ends = [self._call_end] * (self._call_end != closing)
        yield from scanner.read_run(SPACE)
        if (yield from scanner.peek()) == "{":  # as the family's other models write arguments
            closed = yield from self._read_arguments(call)
            yield from scanner.read_run(SPACE)
            yield from self._read_tag(ends)
            return closed
        separator = "{"
        while (tag := (yield from self._read_tag([self._key_start, *ends]))) == self._key_start:
            if not (key := (yield from self._read_key())):
                return False
            call.unsent.append(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            parameter = Parameter(property_schema(root, key), root, bool(strict))
            if not (yield from self._read_value(parameter, call.unsent.append)):
                return False
        if not tag and (yield from scanner.peek_tag(closing)) != closing:
            return False
        call.unsent.append("{}" if separator == "{" else "}")
        return True

    def _read_value(self, parameter: Parameter, sink: Sink) -> Step[bool]:
        """A string streams. Any other value waits for its end, since it may not be JSON."""
        if self._padding:
            yield from self._scanner.skip(self._padding)
        if parameter.is_string((yield from self._scanner.peek())):
            sink('"')
            closed = yield from self._read_text(
                lambda piece: sink(json.dumps(piece, ensure_ascii=False)[1:-1])
            )
            sink('"' * closed)
        else:
            pieces: list[str] = []
            if closed := (yield from self._read_text(pieces.append)):
                sink(parameter.to_json("".join(pieces)))
        return closed

    def _read_text(self, sink: Sink) -> Step[bool]:
        """Passes on a value without the padding that ends it. True if it closed."""
        scanner, closing, held = self._scanner, self._tags.closing, ""
        while character := (yield from scanner.peek()):
            if character != "<":
                piece = scanner.take_run(_UNTIL_TAG)
            elif (tag := (yield from self._read_tag([self._value_end]))) is None:
                return False
            elif tag:
                piece = tag + (yield from scanner.read_run(SPACE))
                if (yield from self._comes(self._key_start, self._call_end, closing)):
                    return True
            elif held and (yield from self._comes(self._key_start, f"{self._call_end}\n{closing}")):
                return True  # the model left the value's end out
            else:
                piece = scanner.take()
            sink(held + piece.removesuffix(self._padding))
            held = self._padding * piece.endswith(self._padding)
        return False

    def _comes(self, *tags: str) -> Step[bool]:
        """Whether one of the tags is next, or the answer ends before that is known."""
        for tag in tags:
            if (yield from self._scanner.peek_tag(tag)):
                return True
        return not (yield from self._scanner.peek())
