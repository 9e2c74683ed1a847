"""One request's output as its caller sees it: tokens, text, and stop strings."""

from tandem.core.messages import Tokens
from tandem.core.request import FinishReason, Request
from tandem.text.detokenizer import Detokenizer
from tandem.text.tokenizer import Tokenizer


class Output:
    """Works token by token, so the result is the same however the tokens were grouped."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None) -> None:
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.finish_reason: FinishReason | None = None
        self._request = request
        self._detokenizer = Detokenizer(tokenizer, request.tokens) if tokenizer else None
        self._ready = ""
        self._held = ""  # the start of a stop string, perhaps

    def extend(self, tokens: Tokens) -> None:
        for index, (token, logprob) in enumerate(zip(tokens.ids, tokens.logprobs, strict=True), 1):
            if self.finish_reason is None:
                self._add(
                    token, logprob, tokens.finish_reason if index == len(tokens.ids) else None
                )

    def take_text(self) -> str:
        """The text that has become final since the last call."""
        text, self._ready = self._ready, ""
        return text

    def _add(self, token: int, logprob: float, finish_reason: FinishReason | None) -> None:
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        self.finish_reason = finish_reason
        if self._detokenizer is None:
            return
        text = self._held
        if token not in self._request.end_tokens:
            text += self._detokenizer.add(token)
        if finish_reason:
            text += self._detokenizer.flush()

        params = self._request.params
        stops = params.stop if len(self.token_ids) > params.min_tokens else ()
        if found := [start for stop in stops if (start := text.find(stop)) >= 0]:
            self.finish_reason = "stop"
            text = text[: min(found)]
        end = len(text)
        if self.finish_reason is None:
            end = min((_partial_match(text, stop) for stop in stops), default=end)
        self._ready += text[:end]
        self._held = text[end:]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` starts that `stop` begins with; len(text) if none does."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
