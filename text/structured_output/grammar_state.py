"""Tracks a request's position in its grammar, and computes the mask of allowed next tokens."""

import re
from collections.abc import Sequence

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from tandem.core.request import Request

Mask = bytes | memoryview  # bit t % 8 of byte t // 8 is set if token t is allowed

# Above llguidance's own, since a recursive GBNF grammar is parsed character by character.
PARSER_LIMITS = LLParserLimits(
    max_items_in_row=20_000, step_max_items=1_000_000, verbose_errors=False
)
# llguidance's errors that leave out its limit.
_LIMIT_ERRORS = {
    "schema too large": "a schema takes more than 50,000 steps to compile; use fewer parts",
}
_POSITIONS = re.compile(r"(?:(?:at )?(\d+)\(\d+\): )*")


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """Never raises: on an error the matcher reports it, and allows only an end token."""
    return LLMatcher(vocabulary, grammar, log_level=0, limits=PARSER_LIMITS)


def describe_error(error: str, grammar: str = "") -> str:
    """llguidance's reason. Of its position, only a line of the caller's own grammar is kept."""
    lines = [line.strip() for line in error.replace("<non-verbose/>", "").splitlines()]
    reasons = [line for line in lines if line.startswith("error: ")] or lines
    reason = _POSITIONS.sub("", reasons[0], count=1).removeprefix("error: ")
    reason = reason.removeprefix("failed to compile JSON schema: ")[:200]
    reason = next((ours for theirs, ours in _LIMIT_ERRORS.items() if theirs in reason), reason)
    if (position := _POSITIONS.match(error)) and position[1]:
        line = "".join(grammar.split("\n")[int(position[1]) - 1 :][:1])
        if (own := line.rpartition(" // line ")[2]).isdigit():
            return f"in line {own} of the grammar, {reason}"
    return reason


class GrammarState:
    """One request's progress through its grammar. Reasoning is not constrained."""

    def __init__(self, vocabulary: LLTokenizer, request: Request) -> None:
        self.mask_words = -(-vocabulary.vocab_size // 32)  # 32-bit words
        self._vocabulary = vocabulary
        self._request = request
        self._matcher: LLMatcher | None = None
        self._answer_tokens: list[int] = []
        self._consumed = 0  # of those, by the matcher
        self._index = 0  # of the next output token
        self._is_reasoning = bool(request.reasoning and request.reasoning.has_begun)
        self._before_drafts = (self._index, self._is_reasoning)
        self._drafts_consumed = 0

    @property
    def matcher(self) -> LLMatcher:
        """Compiled anew for each request: copies, even deep ones, would share a lexer, its lock and
        its errors."""
        if self._matcher is None:
            assert isinstance(self._request.grammar, str)
            self._matcher = compile_grammar(self._vocabulary, self._request.grammar)
        if self._consumed < len(self._answer_tokens):
            self._matcher.consume_tokens(self._answer_tokens[self._consumed :])
            self._consumed = len(self._answer_tokens)
        return self._matcher

    def accept_tokens(self, tokens: Sequence[int]) -> None:
        """Advances past the output tokens that are new since the last call. The matcher follows at
        its next use, or in `consume_tokens`."""
        if self._request.reasoning:
            self._answer_tokens += filter(self._advance, tokens)
        else:
            self._answer_tokens += tokens
            self._index += len(tokens)
        self._before_drafts = (self._index, self._is_reasoning)

    def take_unconsumed(self) -> tuple[LLMatcher, int] | None:
        """If the matcher is behind, it and the next token, which the caller must give to it."""
        if self._matcher is None or self._consumed == len(self._answer_tokens):
            return None
        self._consumed += 1
        return self._matcher, self._answer_tokens[self._consumed - 1]

    def try_draft(self, token: int, mask: Mask) -> bool:
        """Advances past a draft, unless `mask` forbids it or it is an end token."""
        if token in self._request.end_tokens or not mask[token // 8] >> token % 8 & 1:
            return False
        if self._advance(token):
            self._drafts_consumed += self.matcher.consume_token(token)
        return True

    def rollback_drafts(self) -> None:
        self._index, self._is_reasoning = self._before_drafts
        consumed, self._drafts_consumed = self._drafts_consumed, 0
        if self.matcher.is_error():  # errors are permanent, even those that drafts caused
            self._matcher, self._consumed = None, 0
        elif consumed:
            self.matcher.rollback(consumed)

    def apply_reasoning(self, grammar_mask: Mask) -> Mask:
        """Allows any token during reasoning, and the opening tag as the first token."""
        reasoning = self._request.reasoning
        if self._is_reasoning:
            return b"\xff" * len(grammar_mask)
        if self._index == 0 and reasoning and reasoning.max_tokens:
            bits = int.from_bytes(grammar_mask, "little") | 1 << reasoning.opening
            return bits.to_bytes(len(grammar_mask), "little")
        return grammar_mask

    def _advance(self, token: int) -> bool:
        """Returns whether the token belongs to the answer."""
        reasoning, was_inside = self._request.reasoning, self._is_reasoning
        self._is_reasoning = bool(reasoning and reasoning.goes_on(was_inside, self._index, token))
        self._index += 1
        return not was_inside and not self._is_reasoning


def consume_tokens(states: Sequence[GrammarState], executor: LLExecutor) -> None:
    """Brings all their matchers up to date, in parallel."""
    while behind := [pair for state in states if (pair := state.take_unconsumed())]:
        executor.consume_token_par(behind)


def compute_masks(
    states: Sequence[GrammarState],
    executor: LLExecutor,
    table: NDArray[np.int32] | None = None,
    rows: Sequence[int] = (),
) -> list[Mask]:
    """Computes all masks in one call, since releasing the GIL costs more than a typical mask. They
    go into these rows of `table`, or else into a new one, and the results may be views of it."""
    if not states:
        return []
    if table is None:
        table, rows = np.empty((len(states), states[0].mask_words), np.int32), range(len(states))
    matchers = [(state.matcher, row) for state, row in zip(states, rows, strict=True)]
    fill_next_token_bitmask_par(executor, matchers, table)
    data, size = table.data.cast("B"), table.strides[0]
    return [
        state.apply_reasoning(data[row * size : (row + 1) * size])
        for state, row in zip(states, rows, strict=True)
    ]
