"""Follows requests' outputs through their grammar, and says which tokens may come next."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from tandem.core.request import Request


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """Faults show in the matcher, which then allows only an end token."""
    return LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


class GrammarState:
    """A mask has bit t % 8 of byte t // 8 set if token t is allowed. The reasoning is left free."""

    def __init__(self, vocabulary: LLTokenizer, request: Request) -> None:
        self.words = -(-vocabulary.vocab_size // 32)  # in a mask
        self._vocabulary = vocabulary
        self._request = request
        self._answer: list[int] = []
        self._index = 0  # in the output
        self._is_reasoning = bool(request.reasoning and request.reasoning.has_begun)
        self._before_drafts = (self._index, self._is_reasoning)
        self._drafts_consumed = 0

    @cached_property
    def matcher(self) -> LLMatcher:
        """Not a copy of another request's: copies share a lexer, with its lock and its faults."""
        matcher = compile_grammar(self._vocabulary, self._request.grammar or "")
        matcher.consume_tokens(self._answer)
        return matcher

    def accept_tokens(self, tokens: Sequence[int]) -> None:
        """What the output has gained since the last call."""
        answer = [token for token in tokens if self._advance(token)]
        self.matcher.consume_tokens(answer)
        self._answer += answer
        self._before_drafts = (self._index, self._is_reasoning)

    def try_draft(self, token: int, mask: bytes) -> bool:
        """Goes past a draft, if the present mask lets it stand and anything can follow it."""
        if token in self._request.end_tokens or not mask[token // 8] >> token % 8 & 1:
            return False
        if self._advance(token):
            self._drafts_consumed += self.matcher.consume_token(token)
        return True

    def rollback_drafts(self) -> None:
        self._index, self._is_reasoning = self._before_drafts
        consumed, self._drafts_consumed = self._drafts_consumed, 0
        if self.matcher.is_error():  # which is for good, though the output may not go that way
            del self.matcher
        elif consumed:
            self.matcher.rollback(consumed)

    def mask_from(self, grammars: bytes) -> bytes:
        reasoning = self._request.reasoning
        if self._is_reasoning:
            return b"\xff" * len(grammars)
        if self._index == 0 and reasoning and reasoning.max_tokens:
            bits = int.from_bytes(grammars, "little") | 1 << reasoning.opening
            return bits.to_bytes(len(grammars), "little")
        return grammars

    def _advance(self, token: int) -> bool:
        """Returns whether the token belongs to the answer."""
        reasoning, was_on = self._request.reasoning, self._is_reasoning
        self._is_reasoning = bool(reasoning and reasoning.goes_on(was_on, self._index, token))
        self._index += 1
        return not was_on and not self._is_reasoning


def compute_masks(guides: Sequence[GrammarState], executor: LLExecutor) -> list[bytes]:
    """All in one call, since handing the GIL over costs more than a usual mask."""
    if not guides:
        return []
    table = np.empty((len(guides), guides[0].words), np.int32)
    fill_next_token_bitmask_par(executor, [(g.matcher, i) for i, g in enumerate(guides)], table)
    return [guide.mask_from(row.tobytes()) for guide, row in zip(guides, table, strict=True)]
