"""One request's output as its caller sees it: tokens, reasoning, text, and stop strings."""

from tandem.core.output_tokens import PromptReport, Tokens, TopLogprobs
from tandem.core.request import FinishReason, Request
from tandem.text.tokenization.detokenizer import Detokenizer
from tandem.text.tokenization.tokenizer import Tokenizer


class OutputProcessor:
    """Works token by token, so the result is the same however the tokens were grouped."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer | None, markers: frozenset[int] | None = None
    ) -> None:
        """A chat has `markers`: the special tokens that its parser must see, if any. Only a chat's
        reasoning is kept apart from its text."""
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.tops: list[TopLogprobs] = []
        self.prompt = PromptReport()
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None
        skipped = tokenizer.special_ids if tokenizer and request.params.skip_special_tokens else ()
        self.hidden = frozenset(skipped) - markers if markers else frozenset(skipped)
        self._request = request
        self._tokenizer = tokenizer
        self._is_chat = markers is not None
        self._is_reasoning = bool(request.reasoning and request.reasoning.has_begun)
        self._follows_reasoning = False  # and has no text yet
        self._detokenizer = self._new_detokenizer()
        self._thoughts: list[str] = []
        self._ready: list[str] = []
        self._held = ""  # the start of a stop string, perhaps

    def extend(self, tokens: Tokens) -> None:
        self.prompt = tokens.prompt or self.prompt
        for index, (token, logprob) in enumerate(zip(tokens.ids, tokens.logprobs, strict=True), 1):
            if self.finish_reason is None:
                self.token_ids.append(token)
                self.logprobs.append(logprob)
                self.tops += tokens.tops[index - 1 : index]
                self.finish_reason = tokens.finish_reason if index == len(tokens.ids) else None
                if self._detokenizer and not self._reason(self._detokenizer, token):
                    self._answer(self._detokenizer, token)

    def take_text(self) -> str:
        """The text that has become final since the last call."""
        pieces, self._ready = self._ready, []
        return "".join(pieces)

    def take_reasoning(self) -> str:
        pieces, self._thoughts = self._thoughts, []
        return "".join(pieces)

    def _new_detokenizer(self) -> Detokenizer | None:
        tokenizer = self._tokenizer
        return Detokenizer(tokenizer, self._request.tokens, self.hidden) if tokenizer else None

    def _reason(self, detokenizer: Detokenizer, token: int) -> bool:
        """Returns whether the token went to the reasoning, or was one of its tags."""
        if (reasoning := self._request.reasoning) is None:
            return False
        was_on = self._is_reasoning
        is_on = self._is_reasoning = reasoning.goes_on(was_on, len(self.token_ids) - 1, token)
        self.reasoning_tokens += was_on and is_on
        if not self._is_chat or not (was_on or is_on):
            return False
        if was_on and is_on:
            self._thoughts.append(detokenizer.add(token))
        if self.finish_reason or not is_on:  # half a character must not spill into the answer
            self._thoughts.append(detokenizer.flush())
            self._detokenizer = self._new_detokenizer()
            self._follows_reasoning = self._request.grammar is None
        return True

    def _answer(self, detokenizer: Detokenizer, token: int) -> None:
        text, params = self._held, self._request.params
        is_kept = params.include_stop_str_in_output and token in params.stop_token_ids
        if is_kept or token not in self._request.end_tokens:
            text += detokenizer.add(token)
        if self.finish_reason:
            text += detokenizer.flush()
        if self._follows_reasoning:
            text = text.lstrip("\n")
            self._follows_reasoning = not text

        stops = params.stop if len(self.token_ids) > params.min_tokens else ()
        if found := [(start, len(stop)) for stop in stops if (start := text.find(stop)) >= 0]:
            self.finish_reason = "stop"
            start, size = min(found)
            text = text[: start + size * params.include_stop_str_in_output]
        end = len(text)
        if self.finish_reason is None:
            end = min((_partial_match(text, stop) for stop in stops), default=end)
        self._ready.append(text[:end])
        self._held = text[end:]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` starts that `stop` begins with; len(text) if none does."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
