"""Splits an answer, as it streams, into content and tool calls. Each format reads its own calls."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from tandem.text.tool_calls.scanner import SPACE, JsonScanner, Step, unescape
from tandem.text.tool_calls.tools import Tool


@dataclass(frozen=True)
class CallDelta:
    index: int
    name: str | None  # whole, in a call's first delta only
    arguments: str  # the next piece of the arguments' JSON text


@dataclass
class PartialCall:
    """A tool call being read, or what may turn out to be one."""

    name: str = ""
    unsent: list[str] = field(default_factory=list)  # pieces of the arguments
    complete: bool = False
    accepted: bool = False


class CallTags:
    """The tags by which a format sets calls apart from content."""

    opening = ""  # empty where a call is bare, at the start of the answer
    closing = ""
    other_opening = ""  # a word after which calls follow too
    inner: tuple[str, ...] = ()  # between those two, if a tokenizer may have them as tokens
    wrapper: tuple[str, str] | None = None  # around the content

    @property
    def markers(self) -> tuple[str, ...]:
        """The tags that must reach the parser even if they are special tokens."""
        return tuple(filter(None, (self.opening, self.closing, *self.inner, *(self.wrapper or ()))))


class ToolParser(ABC):
    """Gives the same content and calls however the text is split, and accepts any text."""

    _other_openings: tuple[str, ...] = ()  # how a call starts if the model skips the opening tag

    def __init__(self, tags: CallTags, tools: Sequence[Tool], parallel: bool) -> None:
        self._tags = tags
        self._functions = {tool.function.name: tool.function for tool in tools}
        self._parallel = parallel
        self._scanner = JsonScanner(tags.closing)
        # Text up to where a tag may start: at these characters, or at the start of a word.
        self._word = re.compile(rf"[^\s<\[{tags.other_opening[:1]}]*")
        self._content: list[str] = []
        self._calls: list[PartialCall] = []
        self._coroutine = self._parse_answer()

    @property
    def complete_calls(self) -> int:
        """How many calls have had their arguments closed."""
        return sum(call.complete for call in self._calls)

    def feed(self, text: str, final: bool = False) -> tuple[str, list[CallDelta]]:
        """The new content, and at most one delta for each call."""
        known = len(self._calls)
        self._scanner.extend(text, final)
        next(self._coroutine, None)
        deltas = []
        for index in range(max(known - 1, 0), len(self._calls)):
            call = self._calls[index]
            arguments = "".join(call.unsent)
            call.unsent.clear()
            if arguments or index >= known:
                deltas.append(CallDelta(index, call.name if index >= known else None, arguments))
        content = "".join(self._content)
        self._content.clear()
        return content, deltas

    @abstractmethod
    def _read_calls(self, opening: str) -> Step[bool]:
        """Reads the calls after `opening`. True if there was one, or the cut-off start of one.

        What it leaves in the scanner's `taken` was no call, and becomes content.
        """

    def _parse_answer(self) -> Step[None]:
        scanner = self._scanner
        wrap, unwrap = self._tags.wrapper or ("", "")
        openings = (self._tags.opening, self._tags.other_opening, *self._other_openings)
        openings = openings if self._functions else ()
        closing = ""  # a tag only while a call's block is open
        has_content = after_markup = False
        quoted = 0  # wrapper tags open within the content, as in an answer about XML
        while True:
            scanner.taken.clear()
            space = yield from scanner.read_run(SPACE)
            if after_markup:
                space = ""
            if not (yield from scanner.peek()):
                self._content.append(space)
                return
            tag = yield from self._read_tag((*openings, closing, wrap, unwrap), after_markup)
            if tag is None:
                return
            after_markup = False
            if not tag:
                self._content.append(space + scanner.take() + scanner.take_run(self._word))
                has_content = True
            elif tag in openings:
                scanner.taken[:] = [space, tag]
                after_markup = yield from self._read_calls(tag)
                self._content += scanner.taken
                closing = self._tags.closing if after_markup else ""
                has_content |= not after_markup
            elif tag == closing:
                closing, after_markup = "", True
            elif tag == wrap and not has_content:
                yield from scanner.skip("\n")
                has_content = True
            elif tag == unwrap and not quoted:
                self._content.append(space.removesuffix("\n"))
                after_markup = True
            else:
                quoted += 1 if tag == wrap else -1
                self._content.append(space + tag)

    def _read_tag(self, tags: Sequence[str], after_markup: bool = True) -> Step[str | None]:
        """Reads the tag that is next, if any. None if the answer is cut off within one."""
        for tag in filter(None, tags):
            found = yield from self._scanner.peek_tag(tag)
            # Prose can end in "<" or in "i<t". A longer start of a tag is markup, and so is "</",
            # and any start that follows other markup. The start of a tag that is a word is prose.
            if found != tag and tag[0].isalpha():
                continue
            if found and (len(found) > 2 or found == "</" or after_markup):
                return tag if self._scanner.take(len(found)) == tag else None
        return ""

    def _drop_if_cut_off(self) -> Step[bool]:
        """Whether the answer ends here. What was taken is then a call's start, and no content."""
        if is_cut_off := not (yield from self._scanner.peek()):
            self._scanner.taken.clear()
        return is_cut_off

    def _read_arguments(self, call: PartialCall) -> Step[bool]:
        """Reads JSON, which may be inside a string. True if it closed."""
        scanner = self._scanner
        if (yield from scanner.peek()) in ("{", "["):
            return (yield from scanner.stream_value(call.unsent.append))
        if (yield from scanner.peek_tag('"{')) == '"{':
            return (
                yield from scanner.stream_string(lambda piece: call.unsent.append(unescape(piece)))
            )
        value, closed = yield from scanner.read_value()
        if closed:
            inside = unescape(value[1:-1]).strip() if value[0] == '"' else value
            if inside in ("", "null"):
                value = "{}"
            elif inside[0] in "{[":
                value = inside
            call.unsent.append(value)
        return closed

    def _accept(self, call: PartialCall) -> None:
        if not call.accepted and (self._parallel or not self._calls):
            self._calls.append(call)
        call.accepted = True
