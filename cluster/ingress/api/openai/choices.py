"""One choice of a response: turns a generation's deltas into OpenAI's objects."""

import secrets
from abc import ABC, abstractmethod
from itertools import repeat

from tandem.cluster.ingress.api.json_encoding import Json
from tandem.cluster.ingress.api.openai.logprobs import ScoredToken, TokenFormatter
from tandem.cluster.ingress.api.openai.protocol import ChatBody, CompletionBody
from tandem.cluster.ingress.generation import Delta, Generation
from tandem.text.tool_calls.parser import CallDelta, ToolParser


class Choice(ABC):
    """`render` takes the deltas in order. A response that is not streamed has only one."""

    def __init__(self, index: int, generation: Generation, formatter: TokenFormatter) -> None:
        self.index = index
        self.generation = generation
        self._formatter = formatter

    @property
    def completion_tokens(self) -> int:
        return len(self.generation.output.token_ids)

    @abstractmethod
    def render(self, delta: Delta) -> Json: ...

    def _is_first(self, delta: Delta) -> bool:
        return len(delta.token_ids) == len(self.generation.output.token_ids)


class CompletionChoice(Choice):
    def __init__(
        self,
        index: int,
        generation: Generation,
        formatter: TokenFormatter,
        body: CompletionBody,
        echo: tuple[str, Generation] | None,  # the prompt, and the generation that scores it
    ) -> None:
        super().__init__(index, generation, formatter)
        self._body = body
        self._echo = echo
        self._offset = 0

    @property
    def completion_tokens(self) -> int:
        return 0 if self._body.only_echoes else super().completion_tokens

    def render(self, delta: Delta) -> Json:
        body, echo = self._body, self._echo if self._is_first(delta) else None
        if body.only_echoes:
            delta = Delta("", "", [], [], [], "length")
        choice = {
            "index": self.index,
            "text": echo[0] + delta.text if echo else delta.text,
            "logprobs": None if body.logprobs is None else self._logprobs(delta, echo),
            "finish_reason": delta.finish_reason,
        }
        return choice | {"token_ids": delta.token_ids} if body.return_token_ids else choice

    def _logprobs(self, delta: Delta, echo: tuple[str, Generation] | None) -> Json:
        entries, offsets = [], []
        if echo:
            (text, scorer), prompt = echo, self.generation.request.tokens
            scores = ((None, ()), *scorer.output.prompt.scores)
            entries = [
                ScoredToken(token, *score) for token, score in zip(prompt, scores, strict=True)
            ]
            # From the end, since the tokenizer may have put a token or a space before the text.
            *starts, end = self._formatter.offsets(prompt, 0, frozenset())
            offsets = [max(start + len(text) - end, 0) for start in starts]
            self._offset = len(text)
        hidden = self.generation.output.hidden
        *starts, self._offset = self._formatter.offsets(delta.token_ids, self._offset, hidden)
        return self._formatter.completion_logprobs(
            entries + _scored_tokens(delta), offsets + starts
        )


class ChatChoice(Choice):
    def __init__(
        self,
        index: int,
        generation: Generation,
        formatter: TokenFormatter,
        body: ChatBody,
        parser: ToolParser | None,
    ) -> None:
        super().__init__(index, generation, formatter)
        self._body = body
        self._parser = parser

    def render(self, delta: Delta) -> Json:
        body, parser = self._body, self._parser
        reason: str | None = delta.finish_reason
        content, calls = parser.feed(delta.text, bool(reason)) if parser else (delta.text, [])
        if reason == "stop" and parser and parser.complete_calls:
            reason = "tool_calls"
        message: Json = {"role": "assistant"} if self._is_first(delta) else {}
        message["content"] = content or (None if calls else "")
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if calls:
            message["tool_calls"] = [_format_tool_call(call, body.stream) for call in calls]
        choice = {
            "index": self.index,
            "delta" if body.stream else "message": message,
            "logprobs": self._formatter.chat_logprobs(_scored_tokens(delta))
            if body.logprobs
            else None,
            "finish_reason": reason,
        }
        return choice | {"token_ids": delta.token_ids} if body.return_token_ids else choice


def _scored_tokens(delta: Delta) -> list[ScoredToken]:
    return list(map(ScoredToken, delta.token_ids, delta.logprobs, delta.tops or repeat(())))


def _format_tool_call(call: CallDelta, is_streamed: bool) -> Json:
    index_field = {"index": call.index} if is_streamed else {}
    if call.name is None:
        return index_field | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return index_field | {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": function,
    }
