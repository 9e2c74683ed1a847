"""Follows one request's output through its grammar, and says which tokens may come next."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tandem.core.request import Request


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """Faults show in the matcher, which then allows only an end token."""
    return LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


class Guide:
    """A mask has bit t of byte t // 8 set if token t is allowed. The reasoning is left free."""

    def __init__(self, vocabulary: LLTokenizer, request: Request) -> None:
        self.has_failed = False  # the grammar went past llguidance's limits
        self._vocabulary = vocabulary
        self._request = request
        self._anything = b"\xff" * (4 * -(-vocabulary.vocab_size // 32))
        self._index = 0  # in the output
        self._is_reasoning = bool(request.reasoning and request.reasoning.has_begun)

    def mask_after(self, tokens: Sequence[int]) -> bytes:
        """`tokens` is what the output has gained since the last call."""
        self._matcher.consume_tokens([token for token in tokens if self._advance(token)])
        return self._mask()

    def masks_along(self, mask: bytes, drafts: Sequence[int]) -> Iterator[bytes]:
        """From the present mask, the one after each draft, as far as the drafts could stand."""
        before, consumed = (self._index, self._is_reasoning), 0
        for token in drafts:
            if token in self._request.end_tokens or not mask[token // 8] >> token % 8 & 1:
                break
            if self._advance(token):
                consumed += self._matcher.consume_token(token)
            yield (mask := self._mask())
        self._index, self._is_reasoning = before
        if consumed:
            self._matcher.rollback(consumed)

    @cached_property
    def _matcher(self) -> LLMatcher:
        return compile_grammar(self._vocabulary, self._request.grammar or "")

    def _advance(self, token: int) -> bool:
        """Returns whether the token belongs to the answer."""
        reasoning, was_on = self._request.reasoning, self._is_reasoning
        self._is_reasoning = bool(reasoning and reasoning.goes_on(was_on, self._index, token))
        self._index += 1
        return not was_on and not self._is_reasoning

    def _mask(self) -> bytes:
        if self._is_reasoning:
            return self._anything
        mask, reasoning = self._matcher.compute_bitmask(), self._request.reasoning
        self.has_failed = self._matcher.is_error()
        if self._index == 0 and reasoning and reasoning.max_tokens:
            bits = int.from_bytes(mask, "little") | 1 << reasoning.opening
            mask = bits.to_bytes(len(mask), "little")
        return mask[: len(self._anything)]
