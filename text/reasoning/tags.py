"""Reasoning that lies between an opening and a closing token."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from tandem.core.reasoning import Reasoning, ReasoningMarks
from tandem.core.request import Request
from tandem.text.tokenization.tokenizer import Tokenizer

Kind = Literal["reasoning", "answer", "mark"]


class Reading(NamedTuple):
    """What a token of the output belongs to. A mark has no text of its own."""

    kind: Kind
    before: str = ""  # text that comes before the token's; a mark's goes to the answer


_ANSWER = Reading("answer")  # made once, since most tokens are


class Reader(Protocol):
    def read(self, token: int) -> Reading:
        """Takes the output's next token."""

    def held_text(self) -> str:
        """What it has called marks so far, but is the answer if the output ends here."""


class ReasoningFormat:
    """A model's reasoning marks, for a tokenizer that has them as tokens."""

    def __init__(self, marks: ReasoningMarks, tokenizer: Tokenizer, ids: dict[str, int]) -> None:
        self.marks = marks
        self._tokenizer = tokenizer
        self._opening, self._closing = ids[marks.opening], ids[marks.closing]
        self._lead = tokenizer.encode_continuation(marks.lead)
        self._label = tokenizer.encode_continuation(marks.label)

    def prompt_ending(
        self, prompt: Sequence[int], has_budget: bool, has_grammar: bool
    ) -> list[int]:
        """What a chat's prompt needs for the device to find the reasoning, which it looks for only
        in the prompt and at the output's first token."""
        is_needed = (has_budget or has_grammar) and self._last_tag(prompt, False) is None
        return self._lead if is_needed else []

    def start(self, prompt: Sequence[int], is_mid_turn: bool, budget: int) -> Reasoning | None:
        """None if the device has no reasoning to follow after this prompt."""
        last = self._last_tag(prompt, is_mid_turn)
        if last == self._closing:
            return None
        return Reasoning(self._opening, self._closing, last == self._opening, budget)

    def check_budget(self, prompt: Sequence[int], field: str) -> None:
        """Raises RequestError if a budget could not be kept after this prompt."""

    def banned_after_budget(self) -> tuple[int, ...]:
        """The tokens with which the model would begin to reason again."""
        return ()

    def reader(self, request: Request) -> Reader:
        lead = self._lead if request.grammar is None else []
        return TagReader(request.reasoning, self._tokenizer, lead, self._label)

    def _last_tag(self, prompt: Sequence[int], is_mid_turn: bool) -> int | None:
        """The last reasoning tag in the turn being generated. Earlier messages' tags are text."""
        text = ""
        for token in reversed(prompt):
            if token in (self._opening, self._closing):
                return token if token == self._opening or not text else None
            if not is_mid_turn:
                text = (self._tokenizer.decode([token]) + text).strip()
            if token in self._tokenizer.special_ids or not self.marks.label.strip().endswith(text):
                break
        return None


class TagReader:
    """Follows the device's rule, but for a lead, which the device does not pass over."""

    def __init__(
        self,
        reasoning: Reasoning | None,
        tokenizer: Tokenizer | None,
        lead: Sequence[int] = (),
        label: Sequence[int] = (),
    ) -> None:
        self._reasoning, self._tokenizer = reasoning, tokenizer
        self._is_on = bool(reasoning and reasoning.has_begun)
        self._lead, self._label = ([], []) if self._is_on else ([*lead], [*label])
        self._matched: list[int] = []  # of the label
        self._index = 0  # of the next token, without the lead

    def held_text(self) -> str:
        return ""

    def read(self, token: int) -> Reading:
        if self._reasoning is None:
            return _ANSWER
        if self._index == 0 and self._lead[:1] == [token]:
            del self._lead[0]
            return Reading("mark")
        was_on = self._is_on
        self._is_on = self._reasoning.goes_on(was_on, self._index, token)
        self._index += 1
        if was_on and self._is_on:
            return self._read_label(token) if self._label else Reading("reasoning")
        return Reading("mark" if was_on or self._is_on else "answer")

    def _read_label(self, token: int) -> Reading:
        """What only began like the label is reasoning."""
        label, matched = self._label, self._matched
        if label[len(matched) :][:1] == [token]:
            matched.append(token)
            return Reading("mark")
        self._label = []
        assert self._tokenizer is not None
        text, whole = (self._tokenizer.decode(ids).strip() for ids in (matched, label))
        return Reading("reasoning", "" if text == whole else text)
