"""gpt-oss's harmony format, in which a turn is a series of messages, each in a channel.

    <|start|>assistant<|channel|>analysis<|message|>REASONING<|end|>
    <|start|>assistant<|channel|>commentary<|message|>PREAMBLE<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME<|message|>ARGUMENTS<|call|>
    <|start|>assistant<|channel|>final<|message|>ANSWER<|return|>

A prompt ends after the first role. The model may leave any message out, so the device follows the
reasoning only for a budget, and the prompt then opens the analysis message.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from tandem.core.errors import RequestError
from tandem.core.reasoning import Reasoning, ReasoningMarks
from tandem.core.request import Request
from tandem.text.reasoning.tags import Kind, Reader, Reading, ReasoningFormat
from tandem.text.tokenization.tokenizer import Tokenizer
from tandem.text.tool_calls.harmony import CALL, CHANNEL, END, MESSAGE, RETURN, START, recipient

# Where a prompt or an output stands: between two messages, in a header, or in a message's text.
Place = Literal["between", "header", "analysis", "text", "call"]

ROLE, ANALYSIS = "assistant", "analysis"
_IS_ANALYSIS = re.compile(rf"{re.escape(CHANNEL)}\s*{ANALYSIS}")
_MAX_HEADER_TOKENS = 256  # each one decodes the header again


class ChannelFormat(ReasoningFormat):
    def __init__(self, marks: ReasoningMarks, tokenizer: Tokenizer, ids: dict[str, int]) -> None:
        super().__init__(marks, tokenizer, ids)
        self.ids = ids
        self._tags = {token: tag for tag, token in ids.items()}

    def place(self, prompt: Sequence[int]) -> Place:
        """A prompt with no marks at all counts as ending in a header."""
        found = (at for at in reversed(range(len(prompt))) if prompt[at] in self._tags)
        if (last := next(found, None)) is None:
            return "header"
        if (tag := self._tags[prompt[last]]) != MESSAGE:
            return "between" if tag in (END, CALL, RETURN) else "header"
        start = next((at for at in found if prompt[at] == self.ids[START]), 0)
        return _place_after(self._tokenizer.decode(prompt[start:last]))

    def prompt_ending(
        self, prompt: Sequence[int], has_budget: bool, has_grammar: bool
    ) -> list[int]:
        if not has_budget or self.place(prompt) != "header":
            return []
        return [self.ids[CHANNEL], *self._encode(ANALYSIS), self.ids[MESSAGE]]

    def start(self, prompt: Sequence[int], is_mid_turn: bool, budget: int) -> Reasoning | None:
        if self.place(prompt) != "analysis":
            return None
        return Reasoning(self.ids[MESSAGE], self.ids[END], True, budget)

    def check_budget(self, prompt: Sequence[int], field: str) -> None:
        if self.place(prompt) in ("between", "header"):
            raise RequestError(
                field,
                f"{field} needs a prompt that ends in this model's reasoning, after "
                f"{CHANNEL}{ANALYSIS}{MESSAGE}; add that, or send a chat with a generation prompt",
            )

    def banned_after_budget(self) -> tuple[int, ...]:
        header = (self.ids[START], *self._encode(ROLE), self.ids[CHANNEL])
        return (*header, self._encode(ANALYSIS)[0])

    def reader(self, request: Request) -> Reader:
        place = self.place(request.tokens[: request.prompt_length])
        return _ChannelReader(self._tokenizer, self._tags, place, request.reasoning is not None)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode_continuation(text)


def _place_after(header: str) -> Place:
    if recipient(header):
        return "call"
    return "analysis" if _IS_ANALYSIS.search(header) else "text"


class _ChannelReader:
    """Headers are marks, but a call's goes to the answer, for the tool parser to read."""

    def __init__(
        self, tokenizer: Tokenizer, tags: Mapping[int, str], place: Place, is_on_device: bool
    ) -> None:
        self._tokenizer, self._tags = tokenizer, tags
        self._place = place
        self._is_on_device = is_on_device  # where only the end tag ends the reasoning
        self._header: list[int] = []
        self._is_marked = False  # the header has a tag, and so is no text that lacks a header
        self._before = ""  # for the message's first token
        self._seen: set[Place] = set()

    def read(self, token: int) -> Reading:
        tag = self._tags.get(token)
        if self._is_on_device and tag != END:
            return Reading("mark" if tag else "reasoning")
        self._is_on_device = False
        if tag in (END, CALL, RETURN):
            before = self._before if self._place == "call" else self.held_text()
            self._place, self._header, self._is_marked, self._before = "between", [], False, ""
            return Reading("mark", before)
        if self._place in ("between", "header") or tag in (START, CHANNEL):
            return self._read_header(token, tag)
        if tag:
            return Reading("mark")
        self._seen.add(self._place)
        kind: Kind = "reasoning" if self._place == "analysis" else "answer"
        before, self._before = self._before, ""
        return Reading(kind, before)

    def held_text(self) -> str:
        is_text = self._place == "header" and not self._is_marked
        return self._tokenizer.decode(self._header) if is_text else ""

    def _read_header(self, token: int, tag: str | None) -> Reading:
        if tag == START or self._place not in ("between", "header"):
            self._header = []
        self._place = "header"
        self._is_marked |= tag is not None
        if tag == MESSAGE:
            header = self._tokenizer.decode(self._header).removeprefix(START).removeprefix(ROLE)
            self._place = _place_after(header)
            self._before = "\n" * (self._place in self._seen)
            if self._place == "call":
                self._before = START + header + MESSAGE
            return Reading("mark")
        text = self._tokenizer.decode([*self._header, token]).lstrip()
        could_be_header = self._is_marked or "to=".startswith(text[:3])
        if could_be_header and len(self._header) < _MAX_HEADER_TOKENS:
            self._header.append(token)
            return Reading("mark")
        self._place = "text"  # the model keeps to no format, and what it writes must not be lost
        shown = [held for held in self._header if held not in self._tags]
        return Reading("answer", self._tokenizer.decode(shown))
